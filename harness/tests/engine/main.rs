//! The transfer engine against a model, on seeded random scripts: each signalled request completes once and in order,
//! and memory ends up as the model's does, inside the regions and around them.
//!
//! `PROPTEST_CASES` makes a longer run, and `PROPTEST_RNG_SEED` another one.

mod connection;
mod model;
mod script;

use connection::Lab;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn engine_follows_the_model(lab: &Lab) {
    let mut config = Config { failure_persistence: None, max_shrink_time: 20_000, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let result = TestRunner::new(config).run(&script::scripts(), |script| {
        let expected = model::run(&script);
        let actual = lab.run(&script, &expected);
        prop_assert_eq!(&actual.sent, &expected.sent);
        prop_assert_eq!(&actual.received, &expected.received);
        for (side, (actual, expected)) in actual.memories.iter().zip(&expected.memories).enumerate() {
            let difference = || actual.iter().zip(expected).position(|(actual, expected)| actual != expected);
            prop_assert!(actual == expected, "side {} has a wrong byte at {:?}", side, difference());
        }
        Ok(())
    });
    result.unwrap_or_else(|error| panic!("{error}"));
}

/// The posting thread executes what it can, and the kernel takes over at each wait and each failure.
#[test]
fn the_posting_thread_follows_the_model() {
    engine_follows_the_model(&Lab::start(None));
}

/// With a delay armed, the kernel executes every request.
#[test]
fn the_kernel_follows_the_model() {
    engine_follows_the_model(&Lab::start(Some("delay node1 1us")));
}
