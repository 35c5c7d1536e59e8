//! The `malloc` and `mmap` families, for any program that the tracer is built into or preloaded into.

use std::ffi::{c_int, c_void};

use crate::origin::Interpreted;
use crate::ranges::Range;
use crate::sys::{self, Errno};
use crate::table::{Block, Kind, Origin, StackId};
use crate::thread::Inside;
use crate::{Table, active, origin, unwind};

pub type Pointer = *mut c_void;

/// The allocator that the hooks stand on, and what else their program wants done.
///
/// # Safety
/// The first five must behave as the C functions of their names.
pub unsafe trait Host {
    fn malloc(size: usize) -> Pointer;
    fn calloc(count: usize, size: usize) -> Pointer;
    /// The alignment is a power of two, and at least that of a pointer.
    fn memalign(alignment: usize, size: usize) -> Pointer;
    /// # Safety
    /// As for C's.
    unsafe fn realloc(block: Pointer, size: usize) -> Pointer;
    /// # Safety
    /// As for C's.
    unsafe fn free(block: Pointer);

    /// Tells the calling thread's frames in an interpreter from any others, quickly.
    fn interpreted_key() -> Interpreted {
        Interpreted::default()
    }

    /// Those frames, or only those outside the innermost import. It is run on a spare stack.
    fn interpreted_stack(_: &Table, _only_outside_import: bool) -> StackId {
        StackId::default()
    }

    /// Called for each allocation on the heap, whether or not it is recorded.
    fn on_allocation() {}

    /// Called once a block or a mapping is in the table, with no lock held.
    fn on_recorded(_birth: u64) {}

    /// Called for each block or mapping that is made while there is no table. It may start one, and must keep `errno`.
    fn on_untraced(_size: usize) {}

    /// Called for each block that is freed, with what the table had of it.
    fn on_freed(_block: Option<Block>) {}

    /// Called for pages that come or go, whether or not they are recorded.
    fn on_mapping(_pages: Range, _is_mapped: bool, _is_the_allocators: bool) {}
}

/// What is known of a new block before it has a birth and an origin.
#[derive(Clone, Copy)]
struct New {
    start: Pointer,
    size: usize,
    kind: Kind,
    is_resized: bool,
}

/// `known` is the origin, if it is not the caller.
#[inline(always)]
fn record<H: Host>(New { start, size, kind, is_resized }: New, known: Option<Origin>) {
    let table = if known.is_some() { active::table() } else { active::table_for_new_blocks() };
    let Some(table) = table.or_else(|| (H::on_untraced(size), active::table_for_new_blocks()).1) else {
        return;
    };
    let (_errno, birth) = (Errno::save(), table.next_birth());
    let origin = match known {
        Some(origin) => origin,
        None => origin::of_block::<H>(table, size, kind, birth),
    };
    table.add(Block { address: start.addr(), size, kind, is_resized, origin, birth });
    H::on_recorded(birth);
}

#[inline(always)]
pub fn allocate<H: Host>(size: usize, call: impl FnOnce() -> Pointer) -> Pointer {
    allocate_as::<H>(Kind::Heap, size, call)
}

/// Whatever `call` takes from `malloc` or `mmap` in its turn is not recorded.
#[inline(always)]
pub fn allocate_as<H: Host>(kind: Kind, size: usize, call: impl FnOnce() -> Pointer) -> Pointer {
    let (inside, start) = (Inside::enter(), call());
    H::on_allocation();
    if inside.is_some() && !start.is_null() {
        record::<H>(New { start, size, kind, is_resized: false }, None);
    }
    start
}

#[inline(always)]
pub fn allocate_aligned<H: Host>(alignment: usize, size: usize) -> Pointer {
    let alignment = alignment.max(size_of::<usize>()).checked_next_power_of_two();
    alignment.map_or(std::ptr::null_mut(), |alignment| allocate::<H>(size, || H::memalign(alignment, size)))
}

/// A buffer belongs to the line that first made it grow. It stays there, or it would wander between
/// all the lines that add to it.
#[inline(always)]
pub fn reallocate<H: Host>(old: Pointer, size: usize, call: impl FnOnce() -> Pointer) -> Pointer {
    reallocate_as::<H>(Kind::Heap, old, size, call)
}

#[inline(always)]
pub fn reallocate_as<H: Host>(
    kind: Kind,
    old: Pointer,
    size: usize,
    call: impl FnOnce() -> Pointer,
) -> Pointer {
    let Some(_inside) = Inside::enter() else { return call() };
    // It is forgotten first, or another thread could be given the address before that.
    let known = active::table().and_then(|table| Some((table, table.blocks.remove(old.addr())?)));
    let block = call();
    H::on_allocation();
    if !block.is_null() {
        let resized = known.filter(|(_, known)| known.is_resized).map(|(_, known)| known.origin);
        record::<H>(New { start: block, size, kind, is_resized: true }, resized);
    } else if let Some((table, known)) = known.filter(|_| size > 0) {
        table.blocks.insert(known);
    }
    block
}

#[inline(always)]
pub fn release<H: Host>(block: Pointer, call: impl FnOnce()) {
    let inside = Inside::enter();
    if let Some(table) = active::table().filter(|_| inside.is_some()) {
        H::on_freed(table.blocks.remove(block.addr()));
    }
    call();
}

/// Records memory that has just been allocated on a GPU, in place of any that was recorded at that address.
#[inline(always)]
pub fn add_on_gpu<H: Host>(address: usize, size: usize, gpu: u8) {
    if let Some(_inside) = Inside::enter().filter(|_| address != 0) {
        record::<H>(New { start: address as Pointer, size, kind: Kind::Gpu(gpu), is_resized: false }, None);
    }
}

/// Forgets a block that CUDA's driver or PyTorch is about to free. Gives its size, if it was recorded.
pub fn forget<H: Host>(address: usize) -> Option<usize> {
    let (_inside, table) = Inside::enter().zip(active::table())?;
    let block = table.blocks.remove(address);
    H::on_freed(block);
    Some(block?.size)
}

/// Records a block under another address.
pub fn relocate(from: usize, to: usize) {
    if let Some((_inside, table)) = Inside::enter().zip(active::table()) {
        table.blocks.remove(from).inspect(|block| _ = table.blocks.insert(Block { address: to, ..*block }));
    }
}

/// # Safety
/// As for `mmap`.
#[inline(always)]
pub unsafe fn map<H: Host>(
    at: Pointer,
    size: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> Pointer {
    let inside = Inside::enter();
    // SAFETY: the caller keeps this function's contract, which covers this use.
    mapped::<H>(unsafe { sys::map(at, size, access, flags, fd, offset) }, size, inside.as_ref())
}

/// # Safety
/// As for `munmap`.
pub unsafe fn unmap<H: Host>(at: Pointer, size: usize) -> c_int {
    // SAFETY: the caller keeps this function's contract, which covers this use.
    let call = || unsafe { sys::unmap(at, size) };
    unmapping::<H, _>(at, size, Inside::enter().as_ref(), call, |result| *result == 0)
}

/// # Safety
/// As for `mremap`.
#[inline(always)]
pub unsafe fn remap<H: Host>(
    at: Pointer,
    size: usize,
    new_size: usize,
    flags: c_int,
    to: Pointer,
) -> Pointer {
    // SAFETY: the caller keeps this function's contract, which covers this use.
    let (inside, call) = (Inside::enter(), || unsafe { sys::remap(at, size, new_size, flags, to) });
    let start = unmapping::<H, _>(at, size, inside.as_ref(), call, |start| *start != libc::MAP_FAILED);
    mapped::<H>(start, new_size, inside.as_ref())
}

#[inline(always)]
fn mapped<H: Host>(start: Pointer, size: usize, outermost: Option<&Inside>) -> Pointer {
    if start != libc::MAP_FAILED {
        H::on_mapping(Range::pages(start.addr(), size), true, outermost.is_none());
        if outermost.is_some() {
            record::<H>(New { start, size, kind: Kind::Mapping, is_resized: false }, None);
        }
    }
    start
}

fn unmapping<H: Host, T>(
    at: Pointer,
    size: usize,
    outermost: Option<&Inside>,
    call: impl FnOnce() -> T,
    has_succeeded: fn(&T) -> bool,
) -> T {
    let pages = Range::pages(at.addr(), size);
    let change = || {
        let result = call();
        let are_gone = has_succeeded(&result);
        if are_gone {
            H::on_mapping(pages, false, outermost.is_none());
        }
        (result, are_gone)
    };
    match active::table().filter(|_| outermost.is_some()) {
        Some(table) => table.unmap(pages, change),
        None => change().0,
    }
}

/// # Safety
/// As for `dlclose`.
pub unsafe fn unload(library: Pointer) -> c_int {
    // SAFETY: the C library defines it, with this signature.
    let result = unsafe {
        let next = libc::dlsym(libc::RTLD_NEXT, c"dlclose".as_ptr());
        std::mem::transmute::<Pointer, unsafe extern "C" fn(Pointer) -> c_int>(next)(library)
    };
    unwind::forget_code();
    result
}

/// Defines C functions. Each keeps the contract of the C library's function of its name.
#[macro_export]
macro_rules! export {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C-unwind" fn $name($($argument: $kind),*) -> $result {
            // SAFETY: the caller keeps the contract of the C function of this name.
            unsafe { $body }
        }
    )*};
}

/// Defines the `malloc` and `mmap` families and `dlclose`, on top of a [`Host`], and `HOOKS`, which has their names.
#[macro_export]
macro_rules! export_hooks {
    (@list $($name:ident $arguments:tt -> $result:ty $body:block)*) => {
        /// Those that only take blocks away come first, so that whatever is seen to be made is seen to go.
        #[allow(dead_code, reason = "only attaching needs them")]
        const HOOKS: &[&str] = &[$(stringify!($name)),*];

        const _: () = {
            use ::std::ffi::c_int;
            use $crate::hooks::{self, Host as _, Pointer};
            use $crate::sys::page_size;

            $crate::export! { $($name $arguments -> $result $body)* }
        };
    };
    ($host:ty) => {
        $crate::export_hooks! { @list
            free(block: Pointer) -> () { hooks::free::<$host>(block) }
            free_sized(block: Pointer, _size: usize) -> () { hooks::free::<$host>(block) }
            free_aligned_sized(block: Pointer, _alignment: usize, _size: usize) -> () { hooks::free::<$host>(block) }
            munmap(at: Pointer, size: usize) -> c_int { hooks::unmap::<$host>(at, size) }
            dlclose(library: Pointer) -> c_int { hooks::unload(library) }
            realloc(old: Pointer, size: usize) -> Pointer {
                hooks::reallocate::<$host>(old, size, || <$host>::realloc(old, size))
            }
            mremap(at: Pointer, size: usize, new_size: usize, flags: c_int, to: Pointer) -> Pointer {
                hooks::remap::<$host>(at, size, new_size, flags, to)
            }
            malloc(size: usize) -> Pointer { hooks::allocate::<$host>(size, || <$host>::malloc(size)) }
            calloc(count: usize, size: usize) -> Pointer {
                hooks::allocate::<$host>(count.wrapping_mul(size), || <$host>::calloc(count, size))
            }
            aligned_alloc(alignment: usize, size: usize) -> Pointer { hooks::allocate_aligned::<$host>(alignment, size) }
            memalign(alignment: usize, size: usize) -> Pointer { hooks::allocate_aligned::<$host>(alignment, size) }
            valloc(size: usize) -> Pointer { hooks::allocate_aligned::<$host>(page_size(), size) }
            pvalloc(size: usize) -> Pointer {
                hooks::allocate_aligned::<$host>(page_size(), size.div_ceil(page_size()).saturating_mul(page_size()))
            }
            posix_memalign(out: *mut Pointer, alignment: usize, size: usize) -> c_int {
                hooks::posix_memalign::<$host>(&mut *out, alignment, size)
            }
            mmap(at: Pointer, size: usize, access: c_int, flags: c_int, fd: c_int, offset: i64) -> Pointer {
                hooks::map::<$host>(at, size, access, flags, fd, offset)
            }
            mmap64(at: Pointer, size: usize, access: c_int, flags: c_int, fd: c_int, offset: i64) -> Pointer {
                hooks::map::<$host>(at, size, access, flags, fd, offset)
            }
        }
    };
}

/// # Safety
/// As for C's.
#[inline(always)]
pub unsafe fn free<H: Host>(block: Pointer) {
    if !block.is_null() {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        release::<H>(block, || unsafe { H::free(block) });
    }
}

#[inline(always)]
pub fn posix_memalign<H: Host>(out: &mut Pointer, alignment: usize, size: usize) -> c_int {
    if !alignment.is_power_of_two() || alignment < size_of::<usize>() {
        return libc::EINVAL;
    }
    let block = allocate_aligned::<H>(alignment, size);
    if block.is_null() {
        return libc::ENOMEM;
    }
    *out = block;
    0
}
