//! What every sandbox driver has to do, whatever its runtime.

use abide_sandbox_drivers::{Container, Driver, SandboxSpec, State};

use crate::eventually;

pub fn container(image: &str) -> Container {
    Container { image: image.into(), store: uuid::Uuid::new_v4().to_string() }
}

/// Its worker never answers.
pub fn blueprint(token: Option<&str>) -> SandboxSpec {
    let env = [("ABIDE_ADDRESS".into(), "unix:/nonexistent".into())].into();
    SandboxSpec {
        name: format!("sbx-ses-{}", &uuid::Uuid::new_v4().simple().to_string()[..12]),
        env,
        token: token.map(Into::into),
    }
}

/// Each step is taken twice.
pub async fn check_life_cycle(driver: &dyn Driver) {
    let (blueprint, steps) =
        (blueprint(Some("token")), [State::Running, State::Stopped, State::Running, State::Absent]);
    for state in [State::Absent].into_iter().chain(steps).flat_map(|state| [state; 2]) {
        match state {
            State::Running => driver.ensure(&blueprint).await.unwrap(),
            State::Stopped => driver.stop(&blueprint.name).await.unwrap(),
            State::Absent => driver.remove(&blueprint.name).await.unwrap(),
        }
        assert_eq!(driver.probe(&blueprint.name).await.unwrap(), state);
        let listed = Some(&state).filter(|state| **state != State::Absent);
        eventually("its listing", async || driver.list().await.unwrap().get(&blueprint.name) == listed).await;
    }
}
