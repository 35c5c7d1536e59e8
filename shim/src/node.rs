//! Has Node.js load the harness's agent, which samples the JavaScript heap.
//!
//! Node.js exits if it cannot load a script that `NODE_OPTIONS` names. So that is set here, where it can be checked first, and not
//! in the environment that every process inherits.

use std::env;
use std::fs::File;

use plateau_tracer::protocol::NODE_AGENT_VARIABLE;

use crate::symbols::address;

/// `node::Start(int, char**)`
const ENTRY_POINT: &std::ffi::CStr = c"_ZN4node5StartEiPPc";
/// Parts of the options that may forbid loading the agent, or that use V8's sampler themselves.
const OBSTACLES: [&str; 6] =
    ["permission", "policy", "config-file", "build-snapshot", "snapshot-blob", "heap-prof"];

/// The program must have no other thread yet.
pub fn add_agent() -> Option<()> {
    address(ENTRY_POINT)?;
    let agent = env::var(NODE_AGENT_VARIABLE).ok().filter(|path| !path.contains(['"', '\\']))?;
    File::open(&agent).ok()?;
    let options = env::var_os("NODE_OPTIONS").unwrap_or_default().into_string().ok()?;
    let arguments = env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    let is_an_obstacle =
        |word: String| word.starts_with("--") && OBSTACLES.iter().any(|part| word.contains(part));
    let is_allowed = !arguments.chain(options.split(' ').map(String::from)).any(is_an_obstacle);
    // SAFETY: no other thread can be reading the environment.
    is_allowed.then(|| unsafe { env::set_var("NODE_OPTIONS", format!("--require \"{agent}\" {options}")) })
}
