//! Makes CPython's small objects come from `malloc`. Otherwise only its arenas would be seen.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use plateau_tracer::hooks::Pointer;
use plateau_tracer::thread::Inside;

use crate::link::shared;
use crate::symbols::{address, function};

const RAW: c_int = 0;
const MEMORY_AND_OBJECTS: [c_int; 2] = [1, 2];

/// `PyMemAllocatorEx`.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
struct Functions {
    context: usize,
    malloc: usize,
    calloc: usize,
    realloc: usize,
    free: usize,
}

type Access = extern "C" fn(c_int, &mut Functions);

fn get(domain: c_int) -> Option<Functions> {
    let mut functions = Functions::default();
    // SAFETY: this is the documented signature, and it may be called before the interpreter starts.
    let get: Access = unsafe { function(address(c"PyMem_GetAllocator"))? };
    get(domain, &mut functions);
    Some(functions)
}

fn set(mut functions: Functions) -> Option<()> {
    // SAFETY: as above.
    let set: Access = unsafe { function(address(c"PyMem_SetAllocator"))? };
    MEMORY_AND_OBJECTS.into_iter().for_each(|domain| set(domain, &mut functions));
    Some(())
}

/// Does what `PYTHONMALLOC=malloc` does, which `-E` and `-I` ignore. The interpreter must not have started.
pub fn use_malloc() -> Option<()> {
    set(get(RAW)?)
}

/// The same in an interpreter that is running, until it is dropped. pymalloc passes a block that is not its own
/// on to `malloc`'s family, so objects of both kinds can be resized and freed at any time.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "attaching is for x86-64"))]
pub struct Diverted(Option<[Functions; 2]>);

/// pymalloc's functions, and the `malloc` that takes the place of its own.
static OWN: OnceLock<(Functions, usize)> = OnceLock::new();

#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "attaching is for x86-64"))]
impl Diverted {
    /// `None` under any other allocator, such as tracemalloc's or one for debugging.
    pub fn start() -> Option<Self> {
        // SAFETY: this is its signature, and it gives null or a static string.
        let name = unsafe {
            CStr::from_ptr(
                function::<extern "C" fn() -> *const c_char>(address(c"_PyMem_GetCurrentAllocatorName"))?()
                    .as_ref()?,
            )
        };
        if name != c"pymalloc" {
            return (name == c"malloc").then_some(Self(None));
        }
        let (own, Functions { malloc, calloc, .. }) = (get(MEMORY_AND_OBJECTS[0])?, get(RAW)?);
        OWN.get_or_init(|| (own, malloc));
        let diverted = Functions {
            malloc,
            calloc,
            realloc: realloc as *const () as usize,
            free: free as *const () as usize,
            ..own
        };
        set(diverted).map(|()| Self(Some([own, diverted])))
    }
}

impl Drop for Diverted {
    /// If the program has put an allocator of its own on top since, it stays.
    fn drop(&mut self) {
        self.0
            .filter(|[_, diverted]| get(MEMORY_AND_OBJECTS[0]) == Some(*diverted))
            .and_then(|[own, _]| set(own));
    }
}

/// A list's first items are made by resizing nothing.
unsafe extern "C" fn realloc(context: usize, block: Pointer, size: usize) -> Pointer {
    // SAFETY: these are their signatures, and they get the caller's arguments.
    let resize = |(own, malloc): &(Functions, usize)| unsafe {
        Some(match block.is_null() {
            true => function::<unsafe extern "C" fn(usize, usize) -> Pointer>(Some(*malloc))?(context, size),
            false => function::<unsafe extern "C" fn(usize, Pointer, usize) -> Pointer>(Some(own.realloc))?(
                context, block, size,
            ),
        })
    };
    OWN.get().and_then(resize).unwrap_or_default()
}

/// No hook would see an object go that is in an arena.
unsafe extern "C" fn free(context: usize, block: Pointer) {
    if let Some((shared, _inside)) = shared().zip(Inside::enter())
        && !block.is_null()
        && !shared.table.blocks.contains(block.addr())
    {
        shared.older_freed.fetch_add(1, Relaxed);
    }
    // SAFETY: it is pymalloc's function, and gets the caller's arguments.
    unsafe {
        function::<unsafe extern "C" fn(usize, Pointer)>(OWN.get().map(|(own, _)| own.free))
            .inspect(|free| free(context, block))
    };
}
