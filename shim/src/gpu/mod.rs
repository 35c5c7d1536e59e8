//! Memory on GPUs, which goes into the same table as the heap's blocks.
//!
//! PyTorch takes large segments from the driver and cuts its tensors from them. The first tensor has its segment's
//! address and so replaces it in the table, which leaves the tensors and drops the reserve.

mod dlsym;
mod driver;
pub mod pytorch;
mod virtual_memory;
