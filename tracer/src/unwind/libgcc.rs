//! A stack walk that works on every architecture, and is ten times slower than the cached one.

use std::ffi::{c_int, c_void};

use super::modules::Module;
use super::role::{Role, Rules, generation};
use crate::mix;

type Visit<'a> = &'a mut dyn FnMut(usize, usize) -> bool;

unsafe extern "C" {
    fn _Unwind_Backtrace(each: extern "C" fn(*mut c_void, *mut c_void) -> c_int, visit: *mut c_void)
    -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
    fn _Unwind_GetRegionStart(context: *mut c_void) -> usize;
}

/// A place on the stack. A walk starts from its own caller, whatever this is.
#[derive(Clone, Copy)]
pub(crate) struct Here(usize);

impl Here {
    #[inline(always)]
    pub fn now() -> Self {
        let local = 0u8;
        Self(std::hint::black_box(&raw const local).addr())
    }

    #[cfg_attr(target_arch = "x86_64", expect(dead_code, reason = "there it is only the tests' reference"))]
    pub fn depth(self) -> usize {
        self.0
    }
}

/// Gives `visit` each return address, until it answers false.
#[inline(never)]
pub(super) fn walk<const LEARNS: bool>(
    rules: &Rules,
    _: Here,
    mut visit: impl FnMut(usize, Role) -> bool,
) -> bool {
    extern "C" fn each(context: *mut c_void, visit: *mut c_void) -> c_int {
        // SAFETY: libgcc passes a context that is valid during this call, and the pointer that it was given.
        let goes_on =
            unsafe { (*visit.cast::<Visit>())(_Unwind_GetIP(context), _Unwind_GetRegionStart(context)) };
        c_int::from(!goes_on)
    }
    let mut visit: Visit = &mut |address, function| {
        let look_up = || Some(Role::of(&Module::containing(address.checked_sub(1)?)?, function) as u64);
        let rule = rules.get_or(mix(generation(), address as u64), look_up);
        rule.is_some_and(|rule| visit(address, Role::ALL[rule as usize % Role::ALL.len()]))
    };
    // SAFETY: `each` has the signature that libgcc calls.
    unsafe { _Unwind_Backtrace(each, (&raw mut visit).cast()) };
    true
}
