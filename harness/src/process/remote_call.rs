//! Has a thread of another process call one function, and then go on as if nothing had happened.
//!
//! Its registers are laid on its own stack as the kernel lays them for a signal, and the function returns into
//! `rt_sigreturn`. One write of the registers starts all that, and nothing more is needed from this process: it
//! can be killed at any moment.

use std::arch::x86_64::__cpuid_count;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use libc::{c_long, user_regs_struct as Registers};

use crate::evidence::MappingKind;
use crate::sensors::mappings::Mappings;
use crate::sensors::process::Process;

/// The code of these may hold a lock that the loader or `malloc` needs.
const DELICATE: [&str; 6] = ["/libc.so", "/libc-", "/ld-", "/libpthread", "malloc", "plateau_shim"];
/// The kernel's own errors for a call that is to be made again, and the one that `epoll_wait` gives.
const INTERRUPTED: [i32; 5] = [512, 513, 514, 516, libc::EINTR];
/// Calls that cannot simply be made again, or are made with locks held.
const UNSAFE_CALLS: [c_long; 7] = [
    libc::SYS_restart_syscall,
    libc::SYS_close,
    libc::SYS_clone,
    libc::SYS_clone3,
    libc::SYS_fork,
    libc::SYS_vfork,
    libc::SYS_execve,
];
/// How far up a stack an allocator that waits is looked for, and the frame of a signal.
const WAITING_WORDS: usize = 32;
const HANDLER_BYTES: usize = 256 << 10;
const SYSCALL_BYTES: u64 = 2;
const RED_ZONE: usize = 128;
const STACK_NEEDED: usize = 96 << 10;
const DIRECTION_FLAG: u64 = 1 << 10;

/// The extended state of the processor: its note for ptrace, and places in it.
const XSTATE_NOTE: usize = 0x202;
const XSTATE_MARK: usize = 464;
const XSTATE_FEATURES: usize = 512;
const XSTATE_LEAST: usize = 576;
const XSTATE_MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
/// The frame has extended state, and a stack segment.
const CONTEXT_FLAGS: u64 = 7;

pub(super) struct Call<'a> {
    pub function: usize,
    /// The arguments: a C string, and a number.
    pub text: &'a str,
    pub number: u64,
    /// The address of code that calls `rt_sigreturn`.
    pub way_back: usize,
    /// The code of its `malloc`, if that is not glibc's.
    pub allocator: &'a [Range<usize>],
}

/// A thread that stands still until this is dropped.
struct Stopped {
    id: i32,
    /// One that it was about to take.
    signal: i32,
}

impl Stopped {
    fn request(&self, request: libc::c_uint, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: each caller gives what its request takes.
        match unsafe { libc::ptrace(request, self.id, address, data) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// `None` if it stopped for a signal, or has ended.
    fn new(id: i32) -> io::Result<Option<Self>> {
        let (mut thread, mut status) = (Self { id, signal: 0 }, 0);
        thread.request(libc::PTRACE_SEIZE, 0, 0)?;
        thread.request(libc::PTRACE_INTERRUPT, 0, 0)?;
        // SAFETY: `status` is a place for one.
        let is_stopped =
            unsafe { libc::waitpid(id, &mut status, libc::__WALL) } == id && libc::WIFSTOPPED(status);
        let is_event = status >> 16 == libc::PTRACE_EVENT_STOP;
        thread.signal = if is_stopped && !is_event { libc::WSTOPSIG(status) } else { 0 };
        Ok((is_stopped && is_event && libc::WSTOPSIG(status) == libc::SIGTRAP).then_some(thread))
    }

    fn registers(&self) -> io::Result<Registers> {
        // SAFETY: they are plain integers.
        let mut registers: Registers = unsafe { std::mem::zeroed() };
        self.request(libc::PTRACE_GETREGS, 0, (&raw mut registers).addr()).map(|()| registers)
    }

    /// As a signal's frame has it, with a mark inside it and one at its end. Without those the kernel resets the registers
    /// of AVX. Older kernels look for the second where the first says, and refuse a size above the thread's own. Newer ones
    /// look at the thread's own size, which cannot be read. So the first gives the end of the parts in use, and the second
    /// is there and at the end of each later part, whose contents are ignored.
    fn extended_state(&self) -> io::Result<Vec<u8>> {
        let mut state = vec![0; 1 << 16];
        let mut room = libc::iovec { iov_base: state.as_mut_ptr().cast(), iov_len: state.len() };
        self.request(libc::PTRACE_GETREGSET, XSTATE_NOTE, (&raw mut room).addr())?;
        let features = u64::from_ne_bytes(*state[XSTATE_FEATURES..].first_chunk().expect("it is long")) | 3;
        let end = |bit: u32| __cpuid_count(0xD, bit).ebx + __cpuid_count(0xD, bit).eax;
        let size =
            (2..64).filter(|bit| features >> bit & 1 == 1).map(end).fold(XSTATE_LEAST as u32, u32::max);
        let ends =
            Vec::from_iter((2..64).map(end).chain([size]).filter(|end| *end >= size).map(|end| end as usize));
        let mark = [XSTATE_MAGIC[0], size + 4, features as u32, (features >> 32) as u32, size];
        state[XSTATE_MARK..][..size_of_val(&mark)].copy_from_slice(mark.map(u32::to_ne_bytes).as_flattened());
        state.truncate(size as usize);
        state.resize(ends.iter().max().map_or(0, |last| last + size_of::<u32>()), 0);
        ends.iter().for_each(|end| {
            state[*end..][..size_of::<u32>()].copy_from_slice(&XSTATE_MAGIC[1].to_ne_bytes())
        });
        Ok(state)
    }

    fn blocked_signals(&self) -> io::Result<u64> {
        let mut mask = 0u64;
        self.request(libc::PTRACE_GETSIGMASK, size_of_val(&mask), (&raw mut mask).addr()).map(|()| mask)
    }

    /// Whether its stack suggests that it has come here from inside an allocator, which waits for its lock in some call of
    /// glibc's, or that it is in a signal's handler, which may have interrupted anything.
    fn may_hold_a_lock(
        &self,
        now: &Registers,
        call: &Call,
        memory: &File,
        mappings: &Mappings,
    ) -> io::Result<bool> {
        let room =
            mappings.containing(now.rsp as usize).map_or(0, |stack| stack.addresses.end - now.rsp as usize);
        let mut bytes = vec![0; room.min(HANDLER_BYTES)];
        memory.read_exact_at(&mut bytes, now.rsp)?;
        let words = || bytes.as_chunks().0.iter().map(|word| usize::from_ne_bytes(*word));
        let mut near = words().take(WAITING_WORDS).chain([now.rip as usize]);
        Ok(near.any(|word| call.allocator.iter().any(|code| code.contains(&word)))
            || self.blocked_signals()? != 0 && words().any(|word| word == call.way_back))
    }

    /// `resume` is where it is to go on from afterwards.
    fn call(&self, call: &Call, resume: Registers, memory: &File) -> io::Result<()> {
        let (state, mask) = (self.extended_state()?, self.blocked_signals()?);
        let text_at = resume.rsp - (RED_ZONE + call.text.len() + 1) as u64;
        let state_at = (text_at - state.len() as u64) & !63;
        let Registers {
            r8,
            r9,
            r10,
            r11,
            r12,
            r13,
            r14,
            r15,
            rdi,
            rsi,
            rbp,
            rbx,
            rdx,
            rax,
            rcx,
            rsp,
            rip,
            eflags,
            cs,
            ss,
            ..
        } = resume;
        // The kernel refuses these flags for a signal stack, and so leaves the thread's own as it is.
        let header = [call.way_back as u64, CONTEXT_FLAGS, 0, 0, u64::from(u8::MAX), 0];
        let general = [
            r8,
            r9,
            r10,
            r11,
            r12,
            r13,
            r14,
            r15,
            rdi,
            rsi,
            rbp,
            rbx,
            rdx,
            rax,
            rcx,
            rsp,
            rip,
            eflags,
            cs | ss << 48,
        ];
        let words = [&header[..], &general, &[0; 4], &[state_at], &[0; 8], &[mask]].concat();
        let frame = Vec::from_iter(words.into_iter().flat_map(u64::to_ne_bytes));
        // A function is entered with its return address just below a multiple of 16.
        let frame_at = ((state_at - frame.len() as u64) & !15) - 8;
        memory.write_all_at(&[call.text.as_bytes(), &[0]].concat(), text_at)?;
        memory.write_all_at(&state, state_at)?;
        memory.write_all_at(&frame, frame_at)?;
        let start = Registers {
            rip: call.function as u64,
            rsp: frame_at,
            rdi: text_at,
            rsi: call.number,
            rax: 0,
            orig_rax: u64::MAX,
            eflags: eflags & !DIRECTION_FLAG,
            ..resume
        };
        self.request(libc::PTRACE_SETREGS, 0, (&raw const start).addr())
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _unless_it_has_ended = self.request(libc::PTRACE_DETACH, 0, self.signal as usize);
    }
}

/// glibc waits for a lock with a plain `FUTEX_WAIT`, and for anything else with a set of bits.
fn is_safe_call(number: c_long, second_argument: u64) -> bool {
    let is_for_a_lock =
        number == libc::SYS_futex && second_argument as i32 & libc::FUTEX_CMD_MASK != libc::FUTEX_WAIT_BITSET;
    !is_for_a_lock && !UNSAFE_CALLS.contains(&number)
}

/// The registers to go on with, if the thread is somewhere that it can load a library from.
fn safe_point(now: Registers, is_main: bool, mappings: &Mappings) -> Option<Registers> {
    let (stack, code) =
        (mappings.containing(now.rsp as usize)?, mappings.containing(now.rip as usize)?.path.as_deref()?);
    // The main thread's stack grows as it is needed.
    let has_room = stack.kind == MappingKind::Stack
        && (is_main || now.rsp as usize - stack.addresses.start >= STACK_NEEDED);
    let resume = match now.orig_rax as c_long {
        ..0 => Some(now).filter(|_| !DELICATE.iter().any(|name| code.contains(name))),
        number => Some(Registers { rip: now.rip - SYSCALL_BYTES, rax: now.orig_rax, ..now }).filter(|_| {
            INTERRUPTED.contains(&(now.rax as i32).wrapping_neg())
                && is_safe_call(number, now.rsi)
                && !code.contains("/ld-")
        }),
    };
    resume.filter(|_| has_room)
}

/// Tries each thread once, those that wait for something first. False if none was at a safe point.
pub(super) fn try_call(process: &Process, call: &Call) -> io::Result<bool> {
    let (memory, mappings) =
        (File::options().read(true).write(true).open(process.path("mem"))?, Mappings::read(process));
    let rank = |task: std::path::PathBuf| {
        let (id, state) = (
            task.file_name()?.to_str()?.parse::<i32>().ok()?,
            fs::read_to_string(task.join("syscall")).unwrap_or_default(),
        );
        let words = Vec::from_iter(state.split(' '));
        let waits = words[0]
            .parse()
            .ok()
            .zip(words.get(2).and_then(|word| u64::from_str_radix(word.get(2..)?, 16).ok()));
        waits.is_none_or(|(number, argument)| is_safe_call(number, argument)).then_some((waits.is_none(), id))
    };
    let mut threads = Vec::from_iter(process.entries("task").into_iter().filter_map(rank));
    threads.sort_unstable();
    for (.., id) in threads {
        let thread = Stopped::new(id)
            .or_else(|error| if error.raw_os_error() == Some(libc::ESRCH) { Ok(None) } else { Err(error) })?;
        if let Some(thread) = thread
            && let Some(resume) = safe_point(thread.registers()?, id as u32 == process.pid, &mappings)
            && !thread.may_hold_a_lock(&resume, call, &memory, &mappings)?
        {
            return thread.call(call, resume, &memory).map(|()| true);
        }
    }
    Ok(false)
}
