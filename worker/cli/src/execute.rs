//! Hands a parsed command to the function that carries it out.

use anyhow::Result;

use crate::{
    commands::{
        admin, connect, console, control, cost, download, history, inbox, login, mcp, operations, own_logins, plugin,
        records, regression, resources, review, run, runs, schedule, status, token, trigger,
    },
    exit::Exit,
    follow,
    globals::Globals,
    grammar::Command,
    output, reference,
    worker_commands::WorkerCommands,
};

pub async fn execute(command: Command, globals: &Globals, worker: &dyn WorkerCommands) -> Result<Exit> {
    match command {
        Command::Demo => worker.demo(globals).await,
        Command::DemoShop => worker.demo_shop().await,
        Command::Run(args) => run::run(globals, args).await,
        Command::Chat(args) => run::chat(globals, args).await,

        Command::Apply(args) => resources::apply(globals, args).await,
        Command::Validate(files) => resources::validate(globals, files, worker),
        Command::Schema => {
            output::json(&abide_documents::schema());
            Ok(Exit::Done)
        }
        Command::Get(args) => resources::get(globals, args).await,
        Command::Delete(args) => resources::delete(globals, args).await,

        Command::Plugin(command) => plugin::plugin(globals, command).await,

        Command::Connect(args) => connect::connect(globals, args).await,
        Command::Login(args) => login::login(globals, args).await,
        Command::Logins(owner) => own_logins::list(globals, owner).await,
        Command::Logout(args) => own_logins::log_out(globals, args).await,

        Command::Runs(args) => runs::list(globals, args).await,
        Command::Show(run) => runs::show(globals, run.run).await,
        Command::Logs(args) => runs::logs(globals, args).await,
        Command::Attach(run) => follow::attach(globals, &globals.endpoint()?, run.run).await,
        Command::Wait(args) => runs::wait(globals, args).await,

        Command::Cost(args) => cost::cost(globals, args).await,
        Command::Budgets => cost::budgets(globals).await,

        Command::Pause(run) => control::control(globals, "pause", run.run, String::new()).await,
        Command::Resume(run) => control::control(globals, "resume", run.run, String::new()).await,
        Command::Steer(args) => control::steer(globals, args).await,
        Command::Send(args) => control::send(globals, args).await,
        Command::Cancel(run) => control::control(globals, "cancel", run.run, String::new()).await,
        Command::Terminate(run) => control::control(globals, "terminate", run.run, String::new()).await,
        Command::Recover(args) => run::recover(globals, args).await,
        Command::Fork(args) => run::fork(globals, args).await,

        Command::Trigger { command } => trigger::trigger(globals, command).await,
        Command::Schedule { command } => schedule::schedule(globals, command).await,

        Command::Record(args) => regression::record(globals, args).await,
        Command::Test(args) => regression::test(globals, args).await,

        Command::Records(args) => records::records(globals, args).await,

        Command::Operations { all } => operations::list(globals, all).await,
        Command::Resolve(args) => operations::resolve(globals, args).await,

        Command::Review(args) => review::review(globals, args).await,
        Command::Download(args) => download::download(globals, args).await,

        Command::Inbox(args) => inbox::list(globals, args).await,
        Command::Console(args) => console::open(globals, args).await,
        Command::Mcp(args) => mcp::serve(globals, args, worker.on_stop_signals()?).await,
        Command::Approve(args) => inbox::approve(globals, args).await,
        Command::Reject(args) => inbox::reject(globals, args).await,
        Command::Skip(args) => inbox::skip(globals, args).await,
        Command::Answer(args) => inbox::answer(globals, args).await,

        Command::Worker(args) => worker.worker(globals, args).await,
        Command::Up { at_login } => worker.up(globals, at_login).await,
        Command::Status => status::status(globals).await,
        Command::Doctor { model } => worker.doctor(globals, model.as_deref()).await,
        Command::Down { at_login } => worker.down(globals, at_login).await,
        Command::Sandbox => worker.sandbox(globals).await,

        Command::Token(command) => token::token(globals, command).await,
        Command::Audit(args) => admin::audit(globals, args).await,
        Command::Forget(args) => crate::commands::forget::forget(globals, args).await,
        Command::Gc(args) => admin::gc(globals, args).await,
        Command::Reseal => admin::reseal(globals).await,

        Command::Completions { shell } => reference::completions(shell),
        Command::Man { folder } => reference::man(globals, &folder),

        Command::History(run) => history::history(globals, run.run).await,
        Command::Replay { files } => worker.replay(globals, &files).await,
    }
}
