#!/bin/sh
tr '\n' ' ' < "$1" | tr '.?!' '\n\n\n' | awk 'NF > 25 { print NF " words:", $0 }'
