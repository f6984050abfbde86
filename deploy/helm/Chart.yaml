apiVersion: v2
name: abide
description: Workers of abide, on your own Temporal, PostgreSQL and S3
version: 0.1.0
appVersion: "0.1.0"
