//! Keeps the shim in a child whose parent has replaced `LD_PRELOAD`, or the whole environment.
//!
//! These run between `vfork` and `exec`, so they allocate nothing and look nothing up.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;
use std::sync::OnceLock;

use plateau_tracer::protocol::SOCKET_VARIABLE;

use crate::link;
use crate::symbols::{function, next_address};

/// With a larger environment, or a longer list of libraries, the child is judged from /proc.
const MAX_VARIABLES: usize = 2048;
const LONGEST_PRELOAD: usize = 4096;
const PRELOAD: &[u8] = b"LD_PRELOAD=";

type Strings = *const *const c_char;
type Exec = unsafe extern "C" fn(*const c_char, Strings, Strings) -> c_int;
type Spawn =
    unsafe extern "C" fn(*mut c_int, *const c_char, *const c_void, *const c_void, Strings, Strings) -> c_int;

unsafe extern "C" {
    static environ: Strings;
}

struct Next {
    execve: Exec,
    execvpe: Exec,
    posix_spawn: Spawn,
    posix_spawnp: Spawn,
    /// The harness's variable, whole, and its libraries. They are copied, since a program may write its title over them.
    ours: Option<(Vec<u8>, Vec<u8>)>,
}

fn next() -> &'static Next {
    static NEXT: OnceLock<Next> = OnceLock::new();
    let look_up = || {
        let ours = link::settings().map(|(socket, libraries)| {
            ([SOCKET_VARIABLE.to_bytes(), b"=", socket, b" ", libraries, b"\0"].concat(), libraries.into())
        });
        // SAFETY: these are their signatures.
        unsafe {
            Some(Next {
                execve: function(next_address(c"execve"))?,
                execvpe: function(next_address(c"execvpe"))?,
                posix_spawn: function(next_address(c"posix_spawn"))?,
                posix_spawnp: function(next_address(c"posix_spawnp"))?,
                ours,
            })
        }
    };
    NEXT.get_or_init(|| look_up().expect("glibc defines the exec family"))
}

pub fn start() {
    next();
}

/// Calls `run` with `environment`, or with a copy of it in which the harness's libraries come first.
///
/// # Safety
/// `environment` is null, or an array of C strings that ends with null.
unsafe fn with_shim(environment: Strings, run: impl FnOnce(Strings) -> c_int) -> c_int {
    let Some((variable, libraries)) = &next().ours else { return run(environment) };
    // SAFETY: the caller keeps this function's contract, which covers this use.
    let given = (0..).map_while(|index| unsafe {
        Some(CStr::from_ptr(environment.as_ref().and_then(|_| (*environment.add(index)).as_ref())?))
    });
    let theirs =
        given.clone().filter_map(|entry| entry.to_bytes().strip_prefix(PRELOAD)).last().unwrap_or_default();
    // Another harness, further down, has its own variable and its own shim.
    let watcher =
        given.clone().find(|entry| entry.to_bytes().starts_with(&variable[..=SOCKET_VARIABLE.count_bytes()]));
    let is_in_order =
        watcher.is_some_and(|entry| entry.to_bytes_with_nul() != variable || theirs.starts_with(libraries));

    let mut preload = [0; LONGEST_PRELOAD];
    let mut room = &mut preload[..LONGEST_PRELOAD - 1];
    let fits = [PRELOAD, libraries, b" ", theirs].iter().all(|part| room.write_all(part).is_ok());
    if is_in_order || !fits || given.clone().count() + 2 >= MAX_VARIABLES {
        return run(environment);
    }
    let kept = given.filter(|entry| !entry.to_bytes().starts_with(PRELOAD)).map(CStr::as_ptr);
    let added =
        [preload.as_ptr().cast()].into_iter().chain(watcher.is_none().then_some(variable.as_ptr().cast()));
    let mut copy = [std::ptr::null(); MAX_VARIABLES];
    copy.iter_mut().zip(kept.chain(added)).for_each(|(place, entry)| *place = entry);
    run(copy.as_ptr())
}

plateau_tracer::export! {
    execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        with_shim(environment, |environment| (next().execve)(path, arguments, environment))
    }
    execv(path: *const c_char, arguments: Strings) -> c_int {
        with_shim(environ, |environment| (next().execve)(path, arguments, environment))
    }
    execvpe(name: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        with_shim(environment, |environment| (next().execvpe)(name, arguments, environment))
    }
    execvp(name: *const c_char, arguments: Strings) -> c_int {
        with_shim(environ, |environment| (next().execvpe)(name, arguments, environment))
    }
    posix_spawn(pid: *mut c_int, path: *const c_char, actions: *const c_void, settings: *const c_void, arguments: Strings, environment: Strings) -> c_int {
        with_shim(environment, |environment| (next().posix_spawn)(pid, path, actions, settings, arguments, environment))
    }
    posix_spawnp(pid: *mut c_int, name: *const c_char, actions: *const c_void, settings: *const c_void, arguments: Strings, environment: Strings) -> c_int {
        with_shim(environment, |environment| (next().posix_spawnp)(pid, name, actions, settings, arguments, environment))
    }
}
