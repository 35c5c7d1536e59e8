//! Puts the tracer on top of CPython's allocator for objects, of which `malloc` would see only the large ones.
//! The objects stay where they would have been, so the program's own use of memory does not change.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use plateau_tracer::hooks::{self, Pointer};
use plateau_tracer::table::Kind;
use plateau_tracer::thread::Inside;

use crate::link::shared;
use crate::symbols::{address, function};
use crate::{Shim, cleared};

const RAW: c_int = 0;
const MEMORY_AND_OBJECTS: [c_int; 2] = [1, 2];
/// pymalloc passes anything larger on to `malloc`.
const LARGEST_POOLED: usize = 512;

#[repr(C)]
#[derive(Clone, Copy)]
struct Functions {
    malloc: extern "C" fn(usize, usize) -> Pointer,
    calloc: extern "C" fn(usize, usize, usize) -> Pointer,
    realloc: unsafe extern "C" fn(usize, Pointer, usize) -> Pointer,
    free: unsafe extern "C" fn(usize, Pointer),
}

impl Functions {
    fn is(&self, other: &Self) -> bool {
        self.malloc as usize == other.malloc as usize
    }
}

/// `PyMemAllocatorEx`. A wrapper keeps the context, so a thread that sees half of a change sees a whole allocator.
#[repr(C)]
#[derive(Clone, Copy)]
struct Allocator {
    context: usize,
    functions: Functions,
}

/// `PyObjectArenaAllocator`, which pymalloc's pools come from.
#[repr(C)]
#[derive(Clone, Copy)]
struct Arenas {
    context: usize,
    map: extern "C" fn(usize, usize) -> Pointer,
    unmap: unsafe extern "C" fn(usize, Pointer, usize),
}

/// Each of these may be called before the interpreter starts.
struct Interface {
    /// A free-threaded build has mimalloc in its place, which takes no arenas from the interpreter.
    has_pymalloc: bool,
    is_initialized: extern "C" fn() -> c_int,
    get: extern "C" fn(c_int, *mut Allocator),
    set: extern "C" fn(c_int, &Allocator),
    get_arenas: extern "C" fn(*mut Arenas),
    set_arenas: extern "C" fn(&Arenas),
}

static INTERFACE: OnceLock<Interface> = OnceLock::new();
/// Set until the interpreter has chosen its allocator, which `-X dev` and `PYTHONMALLOC` have it do anew.
static MAY_BE_REPLACED: AtomicBool = AtomicBool::new(false);

impl Interface {
    fn find(has_pymalloc: bool) -> Option<Self> {
        // SAFETY: these are the documented signatures.
        unsafe {
            Some(Self {
                has_pymalloc,
                is_initialized: function(address(c"Py_IsInitialized"))?,
                get: function(address(c"PyMem_GetAllocator"))?,
                set: function(address(c"PyMem_SetAllocator"))?,
                get_arenas: function(address(c"PyObject_GetArenaAllocator"))?,
                set_arenas: function(address(c"PyObject_SetArenaAllocator"))?,
            })
        }
    }

    fn allocator(&self, domain: c_int) -> Allocator {
        let mut allocator = std::mem::MaybeUninit::uninit();
        (self.get)(domain, allocator.as_mut_ptr());
        // SAFETY: it has been filled in.
        unsafe { allocator.assume_init() }
    }

    fn arenas(&self) -> Arenas {
        let mut arenas = std::mem::MaybeUninit::uninit();
        (self.get_arenas)(arenas.as_mut_ptr());
        // SAFETY: it has been filled in.
        unsafe { arenas.assume_init() }
    }

    fn wrap(&self) -> Option<()> {
        let raw = self.allocator(RAW).functions;
        for domain in MEMORY_AND_OBJECTS {
            let Allocator { context, functions } = self.allocator(domain);
            if !WRAPPERS.iter().any(|wrapper| wrapper.is(&functions)) {
                let own = Wrapped { functions, has_pools: self.has_pymalloc && !functions.is(&raw) };
                let layer =
                    WRAPPED.iter().position(|layer| layer.get_or_init(|| own).functions.is(&functions))?;
                (self.set)(domain, &Allocator { context, functions: WRAPPERS[layer] });
                HAS_POOLS.store(own.has_pools, Relaxed);
            }
        }
        let arenas = self.arenas();
        if OWN_ARENAS.get_or_init(|| arenas).map as usize == arenas.map as usize {
            (self.set_arenas)(&Arenas { map: map_arena, unmap: unmap_arena, ..arenas });
        }
        Some(())
    }
}

pub fn start(has_pymalloc: bool) {
    Interface::find(has_pymalloc).map(|interface| INTERFACE.set(interface));
}

/// `None` if its objects will not be seen.
pub fn wrap() -> Option<()> {
    let interface = INTERFACE.get()?;
    MAY_BE_REPLACED.store((interface.is_initialized)() == 0, Relaxed);
    interface.wrap()
}

/// Called after each allocation.
#[inline]
pub fn keep_wrapped() {
    #[cold]
    fn check(interface: &Interface) {
        MAY_BE_REPLACED.store(interface.wrap().is_some() && (interface.is_initialized)() == 0, Relaxed);
    }
    if MAY_BE_REPLACED.load(Relaxed) {
        INTERFACE.get().into_iter().for_each(check);
    }
}

/// If the program has put an allocator of its own on top since, the wrapper stays, and passes each call on.
#[cfg(target_arch = "x86_64")]
pub fn unwrap() {
    let Some(interface) = INTERFACE.get() else { return };
    MAY_BE_REPLACED.store(false, Relaxed);
    for domain in MEMORY_AND_OBJECTS {
        let Allocator { context, functions } = interface.allocator(domain);
        let own =
            WRAPPERS.iter().position(|wrapper| wrapper.is(&functions)).and_then(|layer| WRAPPED[layer].get());
        own.inspect(|own| (interface.set)(domain, &Allocator { context, functions: own.functions }));
    }
    if interface.arenas().map as usize == map_arena as *const () as usize {
        OWN_ARENAS.get().inspect(|own| (interface.set_arenas)(own));
    }
}

#[derive(Clone, Copy)]
struct Wrapped {
    functions: Functions,
    has_pools: bool,
}

impl Wrapped {
    #[inline]
    fn kind(&self, size: usize) -> Kind {
        if self.has_pools && size <= LARGEST_POOLED { Kind::Pooled } else { Kind::Heap }
    }
}

/// Each allocator has a wrapper of its own, since one such as tracemalloc's may in turn call an earlier wrapper.
static WRAPPED: [OnceLock<Wrapped>; 4] = [const { OnceLock::new() }; _];
static WRAPPERS: [Functions; 4] = [wrapper::<0>(), wrapper::<1>(), wrapper::<2>(), wrapper::<3>()];

const fn wrapper<const LAYER: usize>() -> Functions {
    #[inline]
    fn own(layer: usize) -> &'static Wrapped {
        WRAPPED[layer].get().expect("it was set before its wrapper was handed out")
    }
    extern "C" fn malloc<const LAYER: usize>(context: usize, size: usize) -> Pointer {
        let own = own(LAYER);
        hooks::allocate_as::<Shim>(own.kind(size), size, || {
            cleared((own.functions.malloc)(context, size), size)
        })
    }
    extern "C" fn calloc<const LAYER: usize>(context: usize, count: usize, size: usize) -> Pointer {
        let (own, bytes) = (own(LAYER), count.wrapping_mul(size));
        hooks::allocate_as::<Shim>(own.kind(bytes), bytes, || (own.functions.calloc)(context, count, size))
    }
    unsafe extern "C" fn realloc<const LAYER: usize>(context: usize, old: Pointer, size: usize) -> Pointer {
        let own = own(LAYER);
        // SAFETY: it gets the caller's arguments.
        hooks::reallocate_as::<Shim>(own.kind(size), old, size, || unsafe {
            (own.functions.realloc)(context, old, size)
        })
    }
    unsafe extern "C" fn free<const LAYER: usize>(context: usize, block: Pointer) {
        // The interpreter frees objects between declaring itself finished and clearing its modules.
        if super::safe_point::has_finalized() {
            crate::announce_end(true);
        }
        if !block.is_null() {
            // SAFETY: it gets the caller's arguments.
            hooks::release::<Shim>(block, || unsafe { (own(LAYER).functions.free)(context, block) });
        }
    }
    Functions {
        malloc: malloc::<LAYER>,
        calloc: calloc::<LAYER>,
        realloc: realloc::<LAYER>,
        free: free::<LAYER>,
    }
}

static OWN_ARENAS: OnceLock<Arenas> = OnceLock::new();
static HAS_POOLS: AtomicBool = AtomicBool::new(false);

/// The interpreter takes the room for its frames in the same way, but not from inside an allocation.
fn count_pools(bytes: i64) {
    if Inside::enter().is_none() && HAS_POOLS.load(Relaxed) {
        shared().inspect(|shared| _ = shared.pool_bytes.fetch_add(bytes, Relaxed));
    }
}

extern "C" fn map_arena(context: usize, size: usize) -> Pointer {
    let arena = OWN_ARENAS.get().map_or(std::ptr::null_mut(), |own| (own.map)(context, size));
    count_pools(if arena.is_null() { 0 } else { size as i64 });
    arena
}

unsafe extern "C" fn unmap_arena(context: usize, arena: Pointer, size: usize) {
    count_pools(-(size as i64));
    // SAFETY: it gets the caller's arguments.
    OWN_ARENAS.get().inspect(|own| unsafe { (own.unmap)(context, arena, size) });
}

/// The harness asks for `malloc` for the sake of an interpreter that is loaded too late to be wrapped.
/// The program must have no other thread yet.
pub fn keep_own_allocator() {
    const VARIABLE: &CStr = c"PYTHONMALLOC";
    // SAFETY: as above, and `getenv` gives null or a C string.
    unsafe {
        let is_malloc =
            libc::getenv(VARIABLE.as_ptr()).as_ref().is_some_and(|value| CStr::from_ptr(value) == c"malloc");
        if is_malloc && !libc::getenv(plateau_tracer::protocol::PYTHONMALLOC_MARK.as_ptr()).is_null() {
            libc::unsetenv(VARIABLE.as_ptr());
        }
    }
}
