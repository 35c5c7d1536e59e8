//! An x86-64 stack walk that has gimli read each return address's call-frame information once, and
//! keeps the result in a word. After that a frame costs one lookup and two loads.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, Register, RegisterRule, UnwindContext,
    UnwindContextStorage, UnwindSection, UnwindTableRow, X86_64,
};

use super::bounds::Bounds;
use super::modules::Module;
use super::role::{Role, Rules, generation};
use crate::mix;

/// How to get from a frame to its caller's. The canonical frame address (CFA) is the caller's `rsp`.
#[derive(Clone, Copy, Default)]
struct UnwindRule {
    /// From the base register to the CFA; 0 if there is no caller, or it cannot be told.
    offset: u32,
    /// How far below the CFA the caller's `rbp` is, or 0 if it is still in its register.
    saved_rbp: u16,
    is_from_rbp: bool,
}

fn pack(step: UnwindRule, role: Role) -> u64 {
    u64::from(step.offset) << 32
        | u64::from(step.saved_rbp) << 16
        | u64::from(step.is_from_rbp) << 8
        | role as u64
}

#[inline(always)]
fn unpack(rule: u64) -> (UnwindRule, Role) {
    let step = UnwindRule {
        offset: (rule >> 32) as u32,
        saved_rbp: (rule >> 16) as u16,
        is_from_rbp: rule >> 8 & 1 == 1,
    };
    (step, Role::ALL[rule as usize % Role::ALL.len()])
}

/// The registers that a walk starts from. They are good for as long as the function that took them has not returned.
#[derive(Clone, Copy)]
pub(crate) struct Here {
    ip: usize,
    sp: usize,
    bp: usize,
}

impl Here {
    #[inline(always)]
    pub fn now() -> Self {
        let (ip, sp, bp);
        // SAFETY: it only copies registers. `rbp` is read first, since it may be one of the outputs.
        unsafe {
            std::arch::asm!(
                "mov {bp}, rbp", "mov {sp}, rsp", "lea {ip}, [rip]",
                bp = out(reg) bp, sp = out(reg) sp, ip = out(reg) ip, options(nomem, nostack, preserves_flags),
            );
        }
        Self { ip, sp, bp }
    }

    #[inline(always)]
    pub fn depth(self) -> usize {
        self.sp
    }
}

/// Gives `visit` each return address, until it answers false. Learning the rule for a new one takes kilobytes of stack.
/// Without `LEARNS` it stops there instead, and gives false.
#[inline(always)]
pub(super) fn walk<const LEARNS: bool>(
    rules: &Rules,
    Here { mut ip, mut sp, mut bp }: Here,
    mut visit: impl FnMut(usize, Role) -> bool,
) -> bool {
    let (mut bounds, generation) = (Bounds::from(sp), generation());
    let rule = |ip: usize| rules.get_or(mix(generation, ip as u64), || LEARNS.then(|| look_up(ip))?);
    while let Some((step, role)) = rule(ip).map(unpack) {
        let frame = if step.is_from_rbp { bp } else { sp }.wrapping_add(step.offset as usize);
        let lowest_read = frame.saturating_sub(usize::from(step.saved_rbp).max(8));
        if !visit(ip, role) || step.offset == 0 || lowest_read < sp || !bounds.reach(frame) {
            return true;
        }
        // SAFETY: the word lies between the stack pointer and a bound that is readable.
        let read = |below: usize| unsafe { ((frame - below) as *const usize).read_unaligned() };
        if step.saved_rbp != 0 {
            bp = read(step.saved_rbp.into());
        }
        (ip, sp) = (read(8), frame);
    }
    false
}

/// A function saves at most the sixteen registers and the return address.
struct OnStack;

impl UnwindContextStorage<usize> for OnStack {
    type Rules = [(Register, RegisterRule<usize>); 18];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

/// libgcc's own lookup is not used, since it can call `malloc` while it holds a lock.
#[cold]
#[inline(never)]
fn look_up(return_address: usize) -> Option<u64> {
    let call = return_address.wrapping_sub(1);
    let Some(module) = Module::search(|module| module.contains(call)).ok()? else {
        // It is in generated code, or is no address at all.
        return Some(pack(UnwindRule::default(), Role::Hidden));
    };
    let (function, step) = decode(&module, call as u64).unwrap_or((usize::MAX, None));
    Some(pack(step.unwrap_or_default(), Role::of(&module, function)))
}

/// The function that holds `address`, and the step out of it.
fn decode(module: &Module, address: u64) -> Option<(usize, Option<UnwindRule>)> {
    // SAFETY: the addresses lie in a segment of a module that stays loaded.
    let bytes = |range: std::ops::Range<usize>| unsafe {
        std::slice::from_raw_parts(range.start as *const u8, range.len())
    };
    let header = module.segments(libc::PT_GNU_EH_FRAME).next()?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(header.start as u64);
    let index = EhFrameHdr::new(bytes(header), NativeEndian).parse(&bases, 8).ok()?;
    let start = index.eh_frame_ptr().direct().ok()? as usize;
    let end = module.segments(libc::PT_LOAD).find(|segment| segment.contains(&start))?.end;
    let (section, bases) = (EhFrame::new(bytes(start..end), NativeEndian), bases.set_eh_frame(start as u64));
    let entry = index.table()?.fde_for_address(&section, &bases, address, EhFrame::cie_from_offset).ok()?;

    let mut context = UnwindContext::<usize, OnStack>::new_in();
    let row = entry.unwind_info_for_address(&section, &bases, &mut context, address).ok();
    Some((entry.initial_address() as usize, row.and_then(step)))
}

fn step(row: &UnwindTableRow<usize, OnStack>) -> Option<UnwindRule> {
    let CfaRule::RegisterAndOffset { register: base @ (X86_64::RSP | X86_64::RBP), offset } = *row.cfa()
    else {
        return None;
    };
    let saved_rbp = match row.register(X86_64::RBP) {
        None | Some(RegisterRule::SameValue) => 0,
        Some(RegisterRule::Offset(offset @ ..=-8)) => offset.unsigned_abs().try_into().ok()?,
        Some(_) => return None,
    };
    let step = UnwindRule { offset: offset.try_into().ok()?, saved_rbp, is_from_rbp: base == X86_64::RBP };
    (row.register(X86_64::RA) == Some(RegisterRule::Offset(-8))).then_some(step)
}
