//! A Node program that takes a command as a line of JSON, and answers with `{value}` or `{error}`.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use serde_json::Value;

/// Its methods block, so the stand-ins need a runtime with threads of its own.
pub struct Bridge {
    program: Child,
    answers: BufReader<ChildStdout>,
}

impl Bridge {
    pub fn start(command: &mut Command) -> Self {
        let mut program = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(program.stdout.take().unwrap());
        Self { program, answers }
    }

    #[track_caller]
    pub fn ask(&mut self, command: Value) -> Value {
        writeln!(self.program.stdin.as_ref().unwrap(), "{command}").unwrap();
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        let mut answer: Value = line.parse().expect("the bridge has ended");
        assert!(answer["error"].is_null(), "{command}: {}", answer["error"].as_str().unwrap());
        answer["value"].take()
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        // This closes its stdin, at which it ends.
        self.program.wait().unwrap();
    }
}
