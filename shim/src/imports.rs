//! Changes which functions the loaded libraries call, in a process that did not preload the shim.

use std::ffi::{CStr, CString, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use plateau_tracer::sys::page_size;
use plateau_tracer::unwind::modules::Module;

use crate::symbols::look_up;

/// Tags of ELF's dynamic section.
const PLT_SIZE: usize = 2;
const STRINGS: usize = 5;
const SYMBOLS: usize = 6;
const RELOCATIONS: usize = 7;
const RELOCATIONS_SIZE: usize = 8;
const PLT_RELOCATIONS: usize = 23;
/// x86-64's relocations for the address of a function, and for a call to one.
const SLOTS: [u32; 2] = [6, 7];

pub struct Redirection {
    pub name: CString,
    pub from: usize,
    pub to: usize,
}

/// Where a library keeps the address of a function that is redirected.
#[derive(Clone, Copy)]
pub struct Slot {
    address: usize,
    /// Whether the loader has made its page read-only.
    is_protected: bool,
    from: usize,
    to: usize,
    /// What it holds until it is first called, if it is certain that it would then be bound to `from`.
    unbound: Option<usize>,
}

impl Slot {
    /// A slot that is bound to some other function is left alone, and gives false.
    ///
    /// # Safety
    /// This and the next need the slot to be mapped.
    pub unsafe fn redirect(&self) -> bool {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { self.replace(|value| value == self.from || Some(value) == self.unbound, self.to) }
    }

    pub unsafe fn restore(&self) {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { self.replace(|value| value == self.to, self.from) };
    }

    pub fn is_mapped(&self) -> bool {
        plateau_tracer::sys::is_readable(self.address)
    }

    unsafe fn replace(&self, is_due: impl Fn(usize) -> bool, value: usize) -> bool {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        let (slot, page) =
            (unsafe { &*(self.address as *const AtomicUsize) }, self.address / page_size() * page_size());
        // SAFETY: the page stays readable throughout.
        let allow =
            |access| !self.is_protected || unsafe { libc::mprotect(page as _, page_size(), access) == 0 };
        if is_due(slot.load(Relaxed)) && allow(libc::PROT_READ | libc::PROT_WRITE) {
            slot.store(value, Relaxed);
            allow(libc::PROT_READ);
        }
        slot.load(Relaxed) == value
    }
}

/// A copy of what the loader says of a library, which may be unloaded at any time.
#[derive(PartialEq)]
pub struct Library {
    pub name: CString,
    bias: usize,
    addresses: Range<usize>,
    dynamic: usize,
    /// The pages that the loader has made read-only.
    protected: Range<usize>,
}

impl Library {
    /// In the order in which symbols are searched for. It is empty if a fork did not end in time.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        Module::for_each(|module| {
            let (page, loaded) = (page_size(), || module.segments(libc::PT_LOAD));
            let protected = module.segments(libc::PT_GNU_RELRO).next().unwrap_or_default();
            all.extend(module.segments(libc::PT_DYNAMIC).next().map(|dynamic| Self {
                name: module.name.into(),
                bias: module.bias,
                addresses: loaded().next().map_or(0, |first| first.start)
                    ..loaded().last().map_or(0, |last| last.end),
                dynamic: dynamic.start,
                protected: protected.start / page * page..protected.end / page * page,
            }));
        });
        all
    }

    pub fn contains(&self, address: usize) -> bool {
        self.addresses.contains(&address)
    }

    /// Opening it waits until the loader has finished with it, and keeps it loaded meanwhile.
    pub fn while_open<T>(&self, work: impl FnOnce(*mut c_void) -> Option<T>) -> Option<T> {
        let name = if self.name.is_empty() { std::ptr::null() } else { self.name.as_ptr() };
        // SAFETY: nothing new is loaded. A handle is a `link_map`, which starts with a bias, a name and a dynamic section.
        unsafe {
            let handle = std::ptr::NonNull::new(libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
            let [bias, _, dynamic] = handle.cast::<[usize; 3]>().read();
            let result =
                ((bias, dynamic) == (self.bias, self.dynamic)).then(|| work(handle.as_ptr())).flatten();
            libc::dlclose(handle.as_ptr());
            result
        }
    }

    /// In the order of the redirections.
    pub fn slots(&self, redirections: &[Redirection]) -> Vec<Slot> {
        let mut slots = Vec::new();
        // SAFETY: the library is open, and these are the tables by which the loader filled its slots.
        self.while_open(|handle| unsafe {
            let (symbols, strings) =
                (self.address(SYMBOLS)? as *const libc::Elf64_Sym, self.address(STRINGS)?);
            let tables = [(RELOCATIONS, RELOCATIONS_SIZE), (PLT_RELOCATIONS, PLT_SIZE)]
                .into_iter()
                .filter_map(|(start, size)| {
                    Some(std::slice::from_raw_parts(
                        self.address(start)? as *const libc::Elf64_Rela,
                        self.entry(size)? / size_of::<libc::Elf64_Rela>(),
                    ))
                });
            for relocation in
                tables.flatten().filter(|relocation| SLOTS.contains(&(relocation.r_info as u32)))
            {
                let symbol = &*symbols.add((relocation.r_info >> 32) as usize);
                let name = CStr::from_ptr((strings + symbol.st_name as usize) as *const _);
                let Some(rank) = redirections.iter().position(|known| *known.name == *name) else { continue };
                let (address, Redirection { from, to, .. }) =
                    (self.bias + relocation.r_offset as usize, &redirections[rank]);
                // A library that was loaded with RTLD_DEEPBIND binds to what it finds among its own dependencies.
                let is_sure = (symbol.st_shndx == 0 || self.contains(*from))
                    && (self.name.is_empty() || look_up(handle, name).is_none_or(|own| own == *from));
                let unbound =
                    Some((address as *const usize).read()).filter(|value| is_sure && self.contains(*value));
                let is_protected = self.protected.contains(&address);
                slots.push((rank, Slot { address, is_protected, from: *from, to: *to, unbound }));
            }
            Some(())
        });
        slots.sort_by_key(|(rank, _)| *rank);
        slots.into_iter().map(|(_, slot)| slot).collect()
    }

    /// # Safety
    /// This and the next need the library to be open.
    unsafe fn entry(&self, tag: usize) -> Option<usize> {
        // SAFETY: the section is pairs of words, and ends with a tag of 0.
        let entries = (0..).map(|index| unsafe { (self.dynamic as *const [usize; 2]).add(index).read() });
        entries.take_while(|[tag, _]| *tag != 0).find(|entry| entry[0] == tag).map(|[_, value]| value)
    }

    /// The loader adds the bias to these, unless the section is read-only.
    unsafe fn address(&self, tag: usize) -> Option<usize> {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { self.entry(tag) }.map(|value| if self.contains(value) { value } else { self.bias + value })
    }
}
