//! C++'s `new` and `delete`.
//!
//! The standard library's call `malloc`, and are left to. jemalloc and tcmalloc bring their own, which do
//! not, so those are replaced by ones that do.

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use plateau_tracer::Host;
use plateau_tracer::hooks::{self, Pointer};
use plateau_tracer::thread::Inside;

use crate::symbols::{address_in, c_name, function, next_address};
use crate::{Shim, allocator};

/// Every form takes up to three words, and a function may be given more than it takes.
type Operator = unsafe extern "C-unwind" fn(usize, usize, usize) -> Pointer;

struct Next {
    name: &'static CStr,
    address: AtomicUsize,
}

impl Next {
    const UNKNOWN: usize = 0;
    const REPLACED: usize = 1;

    /// The definition to pass calls on to, if there is one that is not the allocator's.
    #[inline]
    fn to_follow(&self) -> Option<Operator> {
        if self.address.load(Relaxed) == Self::UNKNOWN {
            let _inside = Inside::enter();
            let address = next_address(self.name).filter(|address| !allocator::defines(*address));
            self.address.store(address.unwrap_or(Self::REPLACED), Relaxed);
        }
        // SAFETY: it is an operator's address.
        unsafe { function(Some(self.address.load(Relaxed)).filter(|address| *address != Self::REPLACED)) }
    }

    /// A definition that can call the program's handler and throw `bad_alloc`.
    #[cold]
    fn to_fail(&self) -> Operator {
        let private = || {
            [c"libstdc++.so.6", c"libc++.so.1"].into_iter().find_map(|library| address_in(library, self.name))
        };
        // SAFETY: it is an operator's address.
        unsafe { function(next_address(self.name).or_else(private)) }.unwrap_or_else(|| std::process::abort())
    }
}

macro_rules! operators {
    ($body:ident: $($name:ident $is_aligned:literal,)*) => {
        plateau_tracer::export! {$(
            $name(first: usize, second: usize, third: usize) -> Pointer {
                static NEXT: Next = Next { name: c_name!($name), address: AtomicUsize::new(Next::UNKNOWN) };
                match NEXT.to_follow() {
                    Some(next) => next(first, second, third),
                    None => $body(&NEXT, [first, second, third], $is_aligned),
                }
            }
        )*}
    };
}

#[inline(always)]
unsafe fn new(next: &Next, [size, second, third]: [usize; 3], is_aligned: bool) -> Pointer {
    let block = match is_aligned {
        true => hooks::allocate_aligned::<Shim>(second, size.max(1)),
        false => hooks::allocate::<Shim>(size, || Shim::malloc(size.max(1))),
    };
    // SAFETY: it gets the caller's arguments.
    if block.is_null() { unsafe { next.to_fail()(size, second, third) } } else { block }
}

#[inline(always)]
unsafe fn delete(_: &Next, [address, ..]: [usize; 3], _: bool) -> Pointer {
    // SAFETY: the block came from `new`, and so from `malloc`.
    hooks::release::<Shim>(address as Pointer, || unsafe { Shim::free(address as Pointer) });
    std::ptr::null_mut()
}

operators! { new:
    _Znwm false, _ZnwmRKSt9nothrow_t false, _ZnwmSt11align_val_t true, _ZnwmSt11align_val_tRKSt9nothrow_t true,
    _Znam false, _ZnamRKSt9nothrow_t false, _ZnamSt11align_val_t true, _ZnamSt11align_val_tRKSt9nothrow_t true,
}

operators! { delete:
    _ZdlPv false, _ZdlPvm false, _ZdlPvRKSt9nothrow_t false,
    _ZdlPvSt11align_val_t true, _ZdlPvmSt11align_val_t true, _ZdlPvSt11align_val_tRKSt9nothrow_t true,
    _ZdaPv false, _ZdaPvm false, _ZdaPvRKSt9nothrow_t false,
    _ZdaPvSt11align_val_t true, _ZdaPvmSt11align_val_t true, _ZdaPvSt11align_val_tRKSt9nothrow_t true,
}
