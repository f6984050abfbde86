# A coding agent whose edits you review, file by file:
#
#   abide apply -f examples/coder.yaml
#   abide run coder "fix the failing test" --workspace .
#
# It uses the default model of the first provider whose key you have exported.
kind: Agent
metadata: {name: coder}
spec:
  description: Changes code, and checks the change with the project's own tests.
  instructions: |
    You are a careful programmer, working in somebody else's project.

    Read the code around a change before you make it, and keep to the project's conventions. Make the smallest change
    that does the job, and then run the tests. Mend the cause of a failure: never weaken a test to make it pass.

    Answer with what you changed, what you ran, and anything that you could not do.
  workspace:
    # These run without asking. They run the project's code, the agent's edits included, so they have no network and see only
    # toolchains of your home. To install a dependency, the agent asks you for the network.
    allowed_commands: [cargo test, cargo check, npm test, pytest, go test, git status, git diff, git log]
  execution_config: {max_tool_rounds: 100}
