//! `dlsym`, by which CUDA's runtime finds the driver.
//!
//! What `RTLD_NEXT` and `RTLD_DEFAULT` mean depends on the caller, which the loader tells by the return address. So this
//! jumps to the real function and does not call it, unless one of the driver's names is looked up in one library.

use std::ffi::{CStr, c_char, c_void};

use super::driver;
use crate::symbols::real_dlsym;

#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        ".cfi_startproc",
        "endbr64",
        "sub rsp, 24",
        ".cfi_def_cfa_offset 32",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "call {choose}",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "add rsp, 24",
        ".cfi_def_cfa_offset 8",
        "jmp rax",
        ".cfi_endproc",
        choose = sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -32]!",
        ".cfi_def_cfa_offset 32",
        ".cfi_offset x29, -32",
        ".cfi_offset x30, -24",
        "stp x0, x1, [sp, 16]",
        "bl {choose}",
        "mov x16, x0",
        "ldp x0, x1, [sp, 16]",
        "ldp x29, x30, [sp], 32",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "br x16",
        ".cfi_endproc",
        choose = sym choose,
    );
}

/// The function that is to answer.
unsafe extern "C" fn choose(library: *mut c_void, name: *const c_char) -> usize {
    let is_one_library = ![libc::RTLD_DEFAULT, libc::RTLD_NEXT].contains(&library);
    // SAFETY: the caller of `dlsym` gives a C string.
    match is_one_library && !name.is_null() && driver::is_traced(unsafe { CStr::from_ptr(name) }) {
        true => look_up_traced as *const () as usize,
        false => real_dlsym() as usize,
    }
}

unsafe extern "C" fn look_up_traced(library: *mut c_void, name: *const c_char) -> usize {
    // SAFETY: these are the arguments of a call of `dlsym`.
    unsafe { driver::traced(CStr::from_ptr(name), real_dlsym()(library, name).expose_provenance()) }
}
