use std::process::Command;

use crate::given;
use crate::support::{Run, Server, plateau};

#[test]
#[ignore = "needs the openai package and the default model"]
fn the_official_python_client_works() {
    let server = Server::start(plateau("serve --api-key sesame"));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/openai_client.py");
    Command::new(given("PLATEAU_TEST_TOOLS", "python/bin/python"))
        .args([script, &format!("http://{}/v1", server.address), "sesame"])
        .exits(0);
}
