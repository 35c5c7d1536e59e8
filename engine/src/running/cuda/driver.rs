//! The parts of CUDA's driver API that the runner uses, with owners that give back what they took.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Mutex;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::error::{Error, Result};

const PTX: &str = concat!(include_str!("kernels/kernels.ptx"), "\0");
/// The release that the PTX was made with, as `cuDriverGetVersion` writes it.
const OLDEST_DRIVER: i32 = 12_000;
/// Ampere, the first with the tensor-core instruction that the kernels use.
const OLDEST_ARCHITECTURE: i32 = 8;

/// Calls a function of the driver, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

/// The same, for a function that returns a value through its first argument.
macro_rules! get {
    ($function:ident($($argument:expr),*)) => {{
        let mut value = MaybeUninit::uninit();
        call!($function(value.as_mut_ptr() $(, $argument)*)).map(|()| value.assume_init())
    }};
}

fn check(function: &str, result: CUresult) -> Result<()> {
    result.result().map_err(|error| {
        let words = error.error_string().map_or("unknown error".into(), CStr::to_string_lossy);
        Error::Cuda(format!("{function} failed: {words} (error {})", result as u32))
    })
}

/// A GPU's primary context, with the kernels loaded. It lasts as long as the process, as it does under CUDA's runtime.
pub(crate) struct Gpu {
    pub number: u8,
    pub name: String,
    pub multiprocessors: usize,
    context: sys::CUcontext,
    module: sys::CUmodule,
}

// SAFETY: the driver's handles are not tied to a thread, and its functions are thread-safe.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn open(number: u8) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().expect("opening a GPU does not panic");
        if let Some(gpu) = open.iter().find(|gpu| gpu.number == number) {
            return Ok(gpu);
        }
        let gpu = &*Box::leak(Box::new(Self::start(number)?));
        open.push(gpu);
        Ok(gpu)
    }

    fn start(number: u8) -> Result<Self> {
        let refuse = |reason: String| Err(Error::Cuda(reason));
        // SAFETY: the library is known to be there, and new enough for each function, before that is called.
        // Every pointer is to a local of the right type, and the PTX ends with a zero.
        unsafe {
            if !sys::is_culib_present() {
                return refuse(
                    "NVIDIA's driver (libcuda.so.1) is not installed, or is not in this container".into(),
                );
            }
            let version = get!(cuDriverGetVersion())?;
            if version < OLDEST_DRIVER {
                let (major, minor) = (version / 1000, version % 1000 / 10);
                return refuse(format!(
                    "the driver is for CUDA {major}.{minor}, and 12.0 or later is needed"
                ));
            }
            call!(cuInit(0))?;
            let count = get!(cuDeviceGetCount())?;
            if i32::from(number) >= count {
                return refuse(format!("there is no cuda:{number}; the last GPU is cuda:{}", count - 1));
            }
            let (device, mut name) = (get!(cuDeviceGet(number.into()))?, [0; 256]);
            call!(cuDeviceGetName(name.as_mut_ptr(), name.len() as i32 - 1, device))?;
            let name = CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned();
            let attribute = |attribute| get!(cuDeviceGetAttribute(attribute, device));
            if attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < OLDEST_ARCHITECTURE {
                return refuse(format!(
                    "{name} is too old: compute capability 8.0 (Ampere) or later is needed"
                ));
            }
            let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
            let context = get!(cuDevicePrimaryCtxRetain(device))?;
            call!(cuCtxSetCurrent(context))?;
            let module = get!(cuModuleLoadData(PTX.as_ptr().cast()))?;
            Ok(Self { number, name, multiprocessors, context, module })
        }
    }

    /// Makes it the calling thread's GPU, which the driver needs for most calls.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is never destroyed.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.enter()?;
        // SAFETY: both pointers are to locals.
        unsafe { get!(cuMemGetInfo_v2(&mut 0)) }.map(|bytes| bytes as u64)
    }
}

/// An address in a GPU's memory.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct DevicePointer(pub u64);

impl DevicePointer {
    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// A kernel that takes the arguments `A`, which is a tuple.
pub(super) struct Kernel<A> {
    name: &'static CStr,
    arguments: PhantomData<A>,
}

impl<A> Kernel<A> {
    pub const fn named(name: &'static CStr) -> Self {
        Self { name, arguments: PhantomData }
    }
}

pub(super) trait Arguments {
    /// The address of each, which is how the driver takes them.
    fn addresses(&mut self) -> [*mut c_void; 2];
}

impl<A> Arguments for (A,) {
    fn addresses(&mut self) -> [*mut c_void; 2] {
        [(&raw mut self.0).cast(), null_mut()]
    }
}

impl<A, B> Arguments for (A, B) {
    fn addresses(&mut self) -> [*mut c_void; 2] {
        [(&raw mut self.0).cast(), (&raw mut self.1).cast()]
    }
}

/// How many thread blocks a kernel is run as, and the threads in each.
#[derive(Debug, Clone, Copy)]
pub(super) struct Grid {
    pub blocks: [usize; 2],
    pub threads: usize,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1], threads }
    }
}

/// A queue of work for a GPU, with the memory and the graphs that its work uses. They all end together, so no queued
/// work can outlive what it points to.
pub(super) struct Stream {
    pub gpu: &'static Gpu,
    handle: sys::CUstream,
    allocations: Vec<DevicePointer>,
    pinned: Vec<*mut c_void>,
    graphs: Vec<sys::CUgraphExec>,
}

// SAFETY: as for `Gpu`. The pointers to pinned memory are only ever handed back to the driver.
unsafe impl Send for Stream {}
// SAFETY: the same.
unsafe impl Sync for Stream {}

/// One of a stream's captured graphs.
#[derive(Debug, Clone, Copy)]
pub(super) struct Graph(usize);

impl Stream {
    /// The calling thread [enters](Gpu::enter) the GPU. Any other must do so before it uses the stream.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        gpu.enter()?;
        // SAFETY: a context is current.
        let handle = unsafe { get!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Self { gpu, handle, allocations: Vec::new(), pinned: Vec::new(), graphs: Vec::new() })
    }

    /// Zeroed memory on the GPU.
    pub fn allocate(&mut self, bytes: usize) -> Result<DevicePointer> {
        // SAFETY: what is cleared has just been allocated.
        unsafe {
            let pointer = DevicePointer(get!(cuMemAlloc_v2(bytes))?);
            self.allocations.push(pointer);
            call!(cuMemsetD8Async(pointer.0, 0, bytes, self.handle)).map(|()| pointer)
        }
    }

    /// Locks pages of the host, so that the GPU copies straight from and to them.
    ///
    /// # Safety
    /// The memory must stay mapped until the stream is dropped.
    pub unsafe fn pin<T>(&mut self, memory: &mut [T]) -> Result<()> {
        let start = memory.as_mut_ptr().cast();
        // SAFETY: the caller guarantees that it outlives the registration.
        unsafe { call!(cuMemHostRegister_v2(start, size_of_val(memory), 0))? };
        self.pinned.push(start);
        Ok(())
    }

    /// Queues a copy to the GPU. The driver refuses one that goes beyond an allocation.
    ///
    /// # Safety
    /// `from` must stay as it is until the next [`Self::wait`].
    pub unsafe fn queue_upload<T: Pod>(&self, from: &[T], to: DevicePointer) -> Result<()> {
        // SAFETY: the caller keeps the source alive.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to.0, from.as_ptr().cast(), size_of_val(from), self.handle)) }
    }

    /// Copies to the GPU, and waits for that.
    pub fn upload<T: Pod>(&self, from: &[T], to: DevicePointer) -> Result<()> {
        // SAFETY: the source is borrowed until the copy is over.
        unsafe { self.queue_upload(from, to)? };
        self.wait()
    }

    /// Copies from the GPU once the queued work is done, and waits for that.
    pub fn download<T: Pod>(&self, from: DevicePointer, to: &mut [T]) -> Result<()> {
        if !to.is_empty() {
            // SAFETY: the target is borrowed until the copy is over, and any bits are a valid `T`.
            unsafe {
                call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from.0, size_of_val(to), self.handle))?
            };
        }
        self.wait()
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.handle)) }
    }

    /// Queues a kernel. A wrong address in its arguments is a fault on the GPU, and cannot touch the host's memory.
    pub fn launch<A: Arguments>(&self, kernel: &Kernel<A>, grid: Grid, mut arguments: A) -> Result<()> {
        let ([across, down], threads) = (grid.blocks.map(|count| count as u32), grid.threads as u32);
        let mut addresses = arguments.addresses();
        // SAFETY: the kernel's type says what arguments it takes, and the driver copies them before it returns.
        unsafe {
            let function = get!(cuModuleGetFunction(self.gpu.module, kernel.name.as_ptr()))?;
            let arguments = addresses.as_mut_ptr();
            call!(cuLaunchKernel(
                function,
                across,
                down,
                1,
                threads,
                1,
                1,
                0,
                self.handle,
                arguments,
                null_mut()
            ))
        }
    }

    /// Makes a graph of the kernels that `launch` queues, which do not run now.
    pub fn capture(&mut self, launch: impl FnOnce(&Self) -> Result<()>) -> Result<Graph> {
        // Other threads of the program may go on using CUDA meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive, and the description is destroyed only after it has been instantiated.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.handle, mode))?;
            let (launched, mut description) = (launch(self), null_mut());
            let ended = call!(cuStreamEndCapture(self.handle, &mut description));
            let graph = launched.and(ended).and_then(|()| get!(cuGraphInstantiateWithFlags(description, 0)));
            if !description.is_null() {
                sys::cuGraphDestroy(description);
            }
            self.graphs.push(graph?);
        }
        Ok(Graph(self.graphs.len() - 1))
    }

    pub fn replay(&self, Graph(index): Graph) -> Result<()> {
        // SAFETY: the graph lives as long as the stream.
        unsafe { call!(cuGraphLaunch(self.graphs[index], self.handle)) }
    }
}

impl Drop for Stream {
    /// These fail only on a GPU that has been lost, with all that was on it.
    fn drop(&mut self) {
        let _ = self.gpu.enter().and_then(|()| self.wait());
        // SAFETY: each handle is this stream's own, and no work is left that uses it.
        unsafe {
            self.graphs.iter().for_each(|graph| _ = sys::cuGraphExecDestroy(*graph));
            self.allocations.iter().for_each(|pointer| _ = sys::cuMemFree_v2(pointer.0));
            self.pinned.iter().for_each(|start| _ = sys::cuMemHostUnregister(*start));
            sys::cuStreamDestroy_v2(self.handle);
        }
    }
}
