//! Captures the calling native stack, without frame pointers.

#[cfg(target_arch = "x86_64")]
mod bounds;
#[cfg(target_arch = "x86_64")]
mod cfi;
#[cfg(any(test, not(target_arch = "x86_64")))]
mod libgcc;
pub mod modules;
mod role;

use std::mem::MaybeUninit;

#[cfg(target_arch = "x86_64")]
pub(crate) use cfi::Here;
#[cfg(target_arch = "x86_64")]
use cfi::walk;
#[cfg(not(target_arch = "x86_64"))]
pub(crate) use libgcc::Here;
#[cfg(not(target_arch = "x86_64"))]
use libgcc::walk;
use modules::Module;
use role::Role;
pub(crate) use role::Rules;
pub use role::{forget_code, hide_interpreter, hide_library, stop_at};

use crate::table::{Language, StackId};
use crate::{Table, mix};

/// Frames beyond these are left out. PyTorch's dispatcher is some sixty deep.
const DEPTH: usize = 128;

/// Tells the stack from others by its innermost `frames` that are not the tracer's own, in a few words of room.
/// `None` if it meets code that [`capture`] has not been through.
#[inline(always)]
pub(crate) fn hash(table: &Table, here: Here, frames: usize, is_interpreted: bool) -> Option<u64> {
    let (mut hash, mut left) = (role::generation(), frames.min(DEPTH));
    let is_known = left == 0
        || walk::<false>(table.rules(), here, |address, role| {
            hash = if role.is_shown(is_interpreted) { mix(hash, address as u64) } else { hash };
            left -= usize::from(role != Role::Hidden);
            role != Role::Outermost && left > 0
        });
    is_known.then_some(hash)
}

pub(crate) fn capture(table: &Table, here: Here, is_interpreted: bool) -> StackId {
    let (mut addresses, mut depth, mut left) = ([MaybeUninit::<usize>::uninit(); DEPTH], 0, DEPTH);
    walk::<true>(table.rules(), here, |address, role| {
        if role.is_shown(is_interpreted) {
            addresses[depth].write(address);
            depth += 1;
        }
        left -= usize::from(role != Role::Hidden);
        role != Role::Outermost && left > 0
    });
    // SAFETY: the first `depth` have been written.
    let addresses = unsafe { addresses[..depth].assume_init_ref() };
    let (stacks, generation) = (&table.stacks, role::generation());
    stacks.intern(depth, &|index| mix(generation, addresses[index] as u64), &|index| {
        let module = Module::containing(addresses[index] - 1)?;
        let key = mix(generation, module.bias as u64);
        let path = module.with_path(|path| stacks.add_text(key, || path.iter().copied()))?;
        stacks.frame(Language::Native, path, (addresses[index] - module.bias) as u32)
    })
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::ffi::{c_int, c_void};
    use std::hint::black_box;

    use super::*;

    /// Compares the two walks from inside the C library, below frames of several shapes.
    #[test]
    fn the_cached_walk_agrees_with_libgcc() {
        extern "C" fn compare(_: *const c_void, _: *const c_void) -> c_int {
            let table = Table::new().unwrap();
            let (mut cached, mut reference) = (Vec::new(), Vec::new());
            cfi::walk::<true>(table.rules(), Here::now(), |address, _| (cached.push(address), true).1);
            libgcc::walk::<true>(table.rules(), libgcc::Here::now(), |address, _| {
                (reference.push(address), true).1
            });
            assert!(reference.len() > 10 && cached.ends_with(&reference[2..]), "{cached:x?}\n{reference:x?}");
            0
        }
        #[repr(align(256))]
        struct Aligned([u8; 70_000]);
        #[inline(never)]
        fn descend(levels: usize) {
            let mut frame = black_box(Aligned([0; _]));
            match levels {
                // SAFETY: the array has four elements of one byte.
                0 => unsafe { libc::qsort(frame.0.as_mut_ptr().cast(), 4, 1, Some(compare)) },
                _ => descend(levels - 1),
            }
            black_box(&frame);
        }
        descend(4);
    }

    /// Its unwind information puts the return address 8 MiB away, far past the top of a test's stack.
    #[unsafe(naked)]
    extern "C" fn call_with_false_rules(_: extern "C" fn() -> usize) -> usize {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "push rax",
            ".cfi_def_cfa_offset 0x800000",
            "call rdi",
            "pop rcx",
            "ret",
            ".cfi_endproc"
        )
    }

    #[test]
    fn a_false_rule_ends_the_walk_at_the_top_of_the_stack() {
        extern "C" fn last_frame() -> usize {
            let (table, mut last) = (Table::new().unwrap(), 0);
            cfi::walk::<true>(table.rules(), Here::now(), |address, _| (last = address, true).1);
            last
        }
        let start = call_with_false_rules as *const () as usize;
        assert!((start..start + 16).contains(&call_with_false_rules(last_frame)));
    }
}
