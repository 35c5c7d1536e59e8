//! Files in memory: on tmpfs, such as /dev/shm. Once closed they are in nobody's RSS, and nothing says
//! whose they are, so the harness is told of each as the program closes it.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use plateau_tracer::origin;
use plateau_tracer::protocol::{Message, Topic};
use plateau_tracer::sys::keeping_errno;
use plateau_tracer::thread::Inside;

use crate::link::{contact, shared};
use crate::symbols::{function, next_address};
use crate::{Shim, session};

unsafe extern "C-unwind" {
    fn __close(fd: c_int) -> c_int;
}

fn is_written_and_in_memory(fd: c_int) -> bool {
    let (mut file, mut system) = (MaybeUninit::<libc::stat>::uninit(), MaybeUninit::<libc::statfs>::uninit());
    // SAFETY: each call fills its structure in when it succeeds. /dev is a tmpfs too, so the kind of file counts.
    unsafe {
        libc::fcntl(fd, libc::F_GETFL) & libc::O_ACCMODE != libc::O_RDONLY
            && libc::fstat(fd, file.as_mut_ptr()) == 0
            && file.assume_init().st_mode & libc::S_IFMT == libc::S_IFREG
            && file.assume_init().st_nlink > 0
            && libc::fstatfs(fd, system.as_mut_ptr()) == 0
            && system.assume_init().f_type == libc::TMPFS_MAGIC
    }
}

#[inline(always)]
fn closing(fd: c_int) {
    if let Some(_inside) = Inside::enter().filter(|_| shared().is_some() || session::is_waiting_to_begin()) {
        keeping_errno(|| {
            is_written_and_in_memory(fd).then(session::begin_if_forked)?;
            Some(contact(
                &Message::new(Topic::Closing, fd as u64, b"").from(origin::here::<Shim>(&shared()?.table)),
            ))
        });
    }
}

plateau_tracer::export! {
    close(fd: c_int) -> c_int {
        closing(fd);
        __close(fd)
    }
    fclose(stream: *mut libc::FILE) -> c_int {
        static NEXT: OnceLock<unsafe extern "C-unwind" fn(*mut libc::FILE) -> c_int> = OnceLock::new();
        closing(keeping_errno(|| libc::fileno(stream)));
        NEXT.get_or_init(|| function(next_address(c"fclose")).expect("glibc defines fclose"))(stream)
    }
}
