//! The loaded program and libraries, as the loader lists them.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use libc::Elf64_Phdr as Segment;

/// Threads inside `dl_iterate_phdr`, plus `FORKING` for each fork under way. A child would inherit the
/// loader's lock held, so a fork waits for them, and no other goes in meanwhile.
static IN_LOADER: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = 1 << 32;
const LONGEST_FORK: Duration = Duration::from_secs(5);

pub extern "C" fn before_fork() {
    IN_LOADER.fetch_add(FORKING, SeqCst);
    while !IN_LOADER.load(SeqCst).is_multiple_of(FORKING) {
        std::thread::yield_now();
    }
}

pub extern "C" fn after_fork_in_parent() {
    IN_LOADER.fetch_sub(FORKING, SeqCst);
}

pub fn after_fork_in_child() {
    IN_LOADER.store(0, SeqCst);
}

pub(super) struct Forking;

/// It is valid while its code has a frame on this stack, since it cannot be unloaded meanwhile.
pub struct Module {
    /// What is added to the addresses in its file.
    pub bias: usize,
    pub name: &'static CStr,
    segments: &'static [Segment],
}

impl Module {
    /// `None` for generated code, and while another thread forks.
    pub(super) fn containing(address: usize) -> Option<Self> {
        Self::find(|module| module.contains(address))
    }

    /// The first that `is_it`, unless a fork is under way.
    pub fn find(is_it: impl FnMut(&Self) -> bool) -> Option<Self> {
        Self::search(is_it).ok()?
    }

    /// Visits each, once no fork is under way. The wait is bounded, since the caller may be a handler of that fork.
    pub fn for_each(mut visit: impl FnMut(&Self)) {
        let began = Instant::now();
        while Self::search(|module| (visit(module), false).1).is_err() && began.elapsed() < LONGEST_FORK {
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Asks `is_it` of each in turn, under the loader's lock. It fails while a fork is under way.
    pub(super) fn search<F: FnMut(&Self) -> bool>(is_it: F) -> Result<Option<Self>, Forking> {
        unsafe extern "C" fn visit<F: FnMut(&Module) -> bool>(
            info: *mut libc::dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes a module, and passes on the pointer that it was given.
            let (module, (is_it, found)) = unsafe {
                let info = &*info;
                let name = info.dlpi_name.as_ref().map_or(c"", |name| CStr::from_ptr(name));
                let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                (
                    Module { bias: info.dlpi_addr as usize, name, segments },
                    &mut *search.cast::<(F, Option<Module>)>(),
                )
            };
            *found = is_it(&module).then_some(module);
            found.is_some().into()
        }
        let mut search = (is_it, None::<Self>);
        IN_LOADER
            .fetch_update(SeqCst, SeqCst, |count| (count < FORKING).then_some(count + 1))
            .or(Err(Forking))?;
        // SAFETY: `visit` is given what it expects.
        unsafe { libc::dl_iterate_phdr(Some(visit::<F>), (&raw mut search).cast()) };
        IN_LOADER.fetch_sub(1, SeqCst);
        Ok(search.1)
    }

    /// The addresses of its segments of one kind.
    pub fn segments(&self, kind: u32) -> impl Iterator<Item = std::ops::Range<usize>> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.bias.wrapping_add(segment.p_vaddr as usize);
            start..start + segment.p_memsz as usize
        })
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments(libc::PT_LOAD).any(|segment| segment.contains(&address))
    }

    /// Its path: empty for the program, and otherwise one that holds in any folder.
    pub fn with_path<T>(&self, take: impl FnOnce(&[u8]) -> T) -> T {
        let (name, mut path) = (self.name.to_bytes(), [0u8; 1024]);
        if name.starts_with(b"/") || !name.contains(&b'/') {
            return take(name);
        }
        // SAFETY: the buffer is as long as is said. The C function may allocate, and the call does not.
        let folder =
            unsafe { libc::syscall(libc::SYS_getcwd, path.as_mut_ptr(), path.len()) }.max(1) as usize;
        let Some(rest) = path.get_mut(folder..folder + name.len()) else { return take(name) };
        rest.copy_from_slice(name);
        path[folder - 1] = b'/';
        take(&path[..folder + name.len()])
    }
}
