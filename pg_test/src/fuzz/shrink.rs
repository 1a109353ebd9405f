//! Makes the choices of a failing case simpler, one at a time, while it fails in the same way.

use std::time::{Duration, Instant};

use super::choices::Choices;
use super::judge::{Failure, Judge, Verdict};
use super::schema::Size;
use crate::Cluster;

const SHRINK_TIME: Duration = Duration::from_secs(30);

pub fn shrink(cluster: &Cluster, mut choices: Choices, size: Size, mut failure: Failure) -> Failure {
    let deadline = Instant::now() + SHRINK_TIME;
    let (mut judge, mut index) = (Judge::connect(cluster, size), 0);
    while index < choices.len() && Instant::now() < deadline {
        for mut simpler in choices.simpler_at(index) {
            if let Verdict::Failed(smaller) = judge.judge(&mut simpler) {
                if smaller.codes == failure.codes && smaller.script.len() <= failure.script.len() {
                    (choices, failure) = (simpler, smaller);
                }
                judge = Judge::connect(cluster, size);
                break;
            }
        }
        index += 1;
    }
    failure
}
