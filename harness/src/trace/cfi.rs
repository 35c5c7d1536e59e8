//! An x86-64 stack walk that reads each return address's DWARF call-frame information once, and keeps
//! the result in 32 bits. After that a frame costs one lookup and two loads.

use std::ffi::{c_int, c_void};
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::unwind::OUTERMOST;

const RBP: u64 = 6;
const RSP: u64 = 7;
const RETURN_ADDRESS: u64 = 16;
/// A larger step is a corrupt rule or a switch of stacks, and is not followed.
const MAX_FRAME_BYTES: usize = 16 << 20;

/// How to get from a frame to its caller's. The canonical frame address (CFA) is the caller's `rsp`.
#[derive(Clone, Copy)]
struct Rule(u32);

impl Rule {
    /// Nothing lies beyond this frame, or it cannot be told what does.
    const LAST: Self = Self(0);
    /// Neither this frame nor any beyond is wanted.
    const OUTSIDE: Self = Self(1);
    const FROM_RBP: u32 = 1 << 7;
    const OFFSET_SHIFT: u32 = 8;

    /// `saved_rbp` is how far below the CFA the caller's `rbp` is, or 0 if it is still in its register.
    fn new(Row { register, offset, saved_rbp, outermost }: Row) -> Option<Self> {
        let from_rbp = [(RSP, 0), (RBP, Self::FROM_RBP)].into_iter().find(|base| base.0 == register)?.1;
        let fits = (8..MAX_FRAME_BYTES as i64).contains(&offset) && (0..128 * 8).contains(&saved_rbp);
        (fits && !outermost)
            .then_some(Self((offset as u32) << Self::OFFSET_SHIFT | from_rbp | (saved_rbp / 8) as u32))
    }
}

/// Gives `visit` each return address, until it answers false.
#[inline(always)]
pub fn walk(mut visit: impl FnMut(usize) -> bool) {
    let (mut ip, mut sp, mut bp): (usize, usize, usize);
    // SAFETY: it only copies registers. `rbp` is read first, since it may be one of the outputs.
    unsafe {
        std::arch::asm!(
            "mov {bp}, rbp", "mov {sp}, rsp", "lea {ip}, [rip]",
            bp = out(reg) bp, sp = out(reg) sp, ip = out(reg) ip, options(nomem, nostack, preserves_flags),
        );
    }
    loop {
        let Rule(rule) = rule(ip);
        if rule == Rule::OUTSIDE.0 || !visit(ip) || rule == Rule::LAST.0 {
            return;
        }
        let frame = if rule & Rule::FROM_RBP == 0 { sp } else { bp }
            .wrapping_add((rule >> Rule::OFFSET_SHIFT) as usize);
        if frame <= sp || frame - sp > MAX_FRAME_BYTES {
            return;
        }
        // SAFETY: the code's own unwind information puts these words on this thread's stack.
        let read = |below: usize| unsafe { ((frame - below) as *const usize).read_unaligned() };
        if let words @ 1.. = (rule % Rule::FROM_RBP) as usize {
            bp = read(8 * words);
        }
        (ip, sp) = (read(8), frame);
        if ip == 0 {
            return;
        }
    }
}

/// Two ways for each value of an address's low bits: the rest of the address, then the rule.
static CACHE: [[AtomicU64; 2]; 1 << 15] = [const { [const { AtomicU64::new(0) }; 2] }; _];

/// Call when code has been unloaded. It also makes the whole cache resident, so that it never seems to grow.
pub fn forget_code() {
    CACHE.as_flattened().iter().for_each(|entry| entry.store(0, Relaxed));
}

#[inline(always)]
fn rule(address: usize) -> Rule {
    let (ways, tag) = (&CACHE[address % CACHE.len()], (address / CACHE.len()) as u64);
    for way in ways {
        let entry = way.load(Relaxed);
        if entry >> 32 == tag {
            return Rule(entry as u32);
        }
    }
    let Some(rule) = look_up(address - 1) else { return Rule::LAST };
    ways[1].store(ways[0].swap(tag << 32 | u64::from(rule.0), Relaxed), Relaxed);
    rule
}

/// Threads inside `dl_iterate_phdr`, plus `FORKING` for each fork under way. A child would inherit the
/// loader's lock held, so a fork waits for them, and no other goes in meanwhile.
static IN_LOADER: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = 1 << 32;

#[allow(dead_code, reason = "for the shim")]
pub fn hold_loader() {
    IN_LOADER.fetch_add(FORKING, SeqCst);
    while !IN_LOADER.load(SeqCst).is_multiple_of(FORKING) {
        std::thread::yield_now();
    }
}

#[allow(dead_code, reason = "for the shim")]
pub fn release_loader(in_child: bool) {
    IN_LOADER.fetch_sub(if in_child { IN_LOADER.load(SeqCst) } else { FORKING }, SeqCst);
}

#[repr(C)]
struct Module {
    base: usize,
    name: *const c_void,
    segments: *const Segment,
    count: u16,
}

/// `Elf64_Phdr`.
#[repr(C)]
struct Segment {
    kind: u32,
    _flags_and_offset: [u32; 3],
    address: usize,
    _physical_and_file_size: [usize; 2],
    size: usize,
    _alignment: usize,
}

#[repr(C)]
struct Search {
    address: usize,
    /// The module's `.eh_frame_hdr`.
    index: Option<NonZeroUsize>,
}

unsafe extern "C" {
    fn dl_iterate_phdr(
        visit: extern "C" fn(&Module, usize, &mut Search) -> c_int,
        search: &mut Search,
    ) -> c_int;
}

/// `None` if the answer cannot be had just now. libgcc's own lookup is not used, since it can call
/// `malloc` while it holds a lock.
#[cold]
fn look_up(address: usize) -> Option<Rule> {
    extern "C" fn visit(module: &Module, _: usize, search: &mut Search) -> c_int {
        const LOAD: u32 = 1;
        const EH_FRAME: u32 = 0x6474_E550;
        // SAFETY: the loader gives this many program headers.
        let segments = unsafe { std::slice::from_raw_parts(module.segments, module.count.into()) };
        let start = |segment: &Segment| module.base.wrapping_add(segment.address);
        let inside =
            segments.iter().any(|s| s.kind == LOAD && search.address.wrapping_sub(start(s)) < s.size);
        search.index = segments
            .iter()
            .find(|segment| inside && segment.kind == EH_FRAME)
            .map(start)
            .and_then(NonZeroUsize::new);
        c_int::from(inside)
    }
    let mut search = Search { address, index: None };
    IN_LOADER.fetch_update(SeqCst, SeqCst, |count| (count < FORKING).then_some(count + 1)).ok()?;
    // SAFETY: `visit` has the signature that the loader calls, and the structures are prefixes of its own.
    unsafe { dl_iterate_phdr(visit, &mut search) };
    IN_LOADER.fetch_sub(1, SeqCst);
    Some(search.index.and_then(|index| decode(index.get(), address)).unwrap_or(Rule::LAST))
}

/// Reads the unwind sections of a module that has a frame on this stack, and so stays loaded.
#[derive(Clone, Copy)]
struct Reader(usize);

impl Reader {
    fn fixed<T: Copy>(&mut self) -> T {
        self.0 += size_of::<T>();
        // SAFETY: the sections are mapped, and describe their own lengths.
        unsafe { ((self.0 - size_of::<T>()) as *const T).read_unaligned() }
    }

    /// A LEB128 number, and how many bits it had.
    fn number(&mut self) -> (u64, u32) {
        let (mut value, mut bits) = (0, 0);
        loop {
            let byte: u8 = self.fixed();
            value |= u64::from(byte & 0x7F).wrapping_shl(bits);
            bits += 7;
            if byte < 0x80 {
                return (value, bits);
            }
        }
    }

    fn unsigned(&mut self) -> u64 {
        self.number().0
    }

    fn signed(&mut self) -> i64 {
        let (value, bits) = self.number();
        let unused = 64u32.saturating_sub(bits);
        (value << unused) as i64 >> unused
    }

    fn skip_block(&mut self) {
        let length = self.unsigned();
        self.0 += length as usize;
    }

    /// Reads a record's length, and gives its end.
    fn record_end(&mut self) -> usize {
        let length: u32 = self.fixed();
        self.0 + length as usize
    }
}

/// The columns of the unwind table that matter here.
#[derive(Clone, Copy, Default)]
struct Row {
    register: u64,
    offset: i64,
    saved_rbp: i64,
    outermost: bool,
}

/// Handles what x86-64 linkers write: a sorted index, and 32-bit relative addresses.
fn decode(index: usize, address: usize) -> Option<Rule> {
    let mut header = Reader(index);
    let ([1, 0x1B, 0x03, 0x3B], _, count): ([u8; 4], i32, u32) =
        (header.fixed(), header.fixed(), header.fixed())
    else {
        return None;
    };
    // SAFETY: the header is followed by `count` aligned pairs: a function, and its description.
    let entries = unsafe { std::slice::from_raw_parts(header.0 as *const [i32; 2], count as usize) };
    let absolute = |offset: i32| index.wrapping_add_signed(offset as isize);
    let [function, description] =
        entries[..entries.partition_point(|entry| absolute(entry[0]) <= address)].last()?.map(absolute);
    if function == OUTERMOST.load(Relaxed) {
        return Some(Rule::OUTSIDE);
    }

    let mut own = Reader(description);
    let own_end = own.record_end();
    let mut common = Reader(own.0 - own.fixed::<u32>() as usize);
    let (start, length) = (own.0.wrapping_add_signed(own.fixed::<i32>() as isize), own.fixed::<u32>());
    if start != function || address - function >= length as usize {
        return None;
    }
    let common_end = common.record_end();
    let (_id, _version, augmentation): (u32, u8, u8) = (common.fixed(), common.fixed(), common.fixed());
    while augmentation != 0 && common.fixed::<u8>() != 0 {}
    let (code_unit, data_unit, _return_column) =
        (common.unsigned() as usize, common.signed(), common.unsigned());
    if augmentation == b'z' {
        common.skip_block();
        own.skip_block();
    }
    let mut program = Program { left: address - function, code_unit, data_unit, initial: Row::default() };
    program.initial = program.run(common, common_end)?;
    Rule::new(program.run(own, own_end)?)
}

struct Program {
    /// Bytes of code between the current row and the address.
    left: usize,
    code_unit: usize,
    data_unit: i64,
    initial: Row,
}

impl Program {
    /// Follows `DW_CFA_*` instructions up to the address.
    fn run(&mut self, mut code: Reader, end: usize) -> Option<Row> {
        let (mut row, mut remembered, mut depth) = (self.initial, [Row::default(); 8], 0);
        while code.0 < end {
            let (opcode, mut advance): (u8, usize) = (code.fixed(), 0);
            let low = u64::from(opcode & 0x3F);
            // A register, and how far below the CFA it is now saved; negative if it is anywhere else.
            let mut saved = (u64::MAX, 0);
            match opcode {
                0x00 => {}
                0x40..=0x7F => advance = low as usize,
                0x02 => advance = code.fixed::<u8>().into(),
                0x03 => advance = code.fixed::<u16>().into(),
                0x04 => advance = code.fixed::<u32>() as usize,
                0x80..=0xBF => saved = (low, code.unsigned() as i64 * -self.data_unit),
                0x05 => saved = (code.unsigned(), code.unsigned() as i64 * -self.data_unit),
                0x11 => saved = (code.unsigned(), code.signed() * -self.data_unit),
                0xC0..=0xFF => saved = (low, self.initial.saved_rbp),
                0x06 => saved = (code.unsigned(), self.initial.saved_rbp),
                0x07 => saved = (code.unsigned(), -1),
                0x08 => saved = (code.unsigned(), 0),
                0x09 => saved = (code.unsigned(), -1 - code.unsigned() as i64),
                0x10 | 0x16 => {
                    saved = (code.unsigned(), -1);
                    code.skip_block();
                }
                0x0A => (*remembered.get_mut(depth)?, depth) = (row, depth + 1),
                0x0B => (row, depth) = (remembered[depth.checked_sub(1)?], depth - 1),
                0x0C => (row.register, row.offset) = (code.unsigned(), code.unsigned() as i64),
                0x12 => (row.register, row.offset) = (code.unsigned(), code.signed() * self.data_unit),
                0x0D => row.register = code.unsigned(),
                0x0E => row.offset = code.unsigned() as i64,
                0x13 => row.offset = code.signed() * self.data_unit,
                0x0F => {
                    row.register = u64::MAX;
                    code.skip_block();
                }
                0x2E => _ = code.unsigned(),
                _ => return None,
            }
            match saved {
                (RBP, below) => row.saved_rbp = below,
                (RETURN_ADDRESS, below) => row.outermost = below != 8,
                _ => {}
            }
            let Some(left) = self.left.checked_sub(advance * self.code_unit) else { break };
            self.left = left;
        }
        Some(row)
    }
}
