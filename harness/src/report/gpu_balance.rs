//! What the processes that run PyTorch had on GPUs at the end.

use serde::Serialize;

use crate::evidence::Quantity;
use crate::judge::Balance;
use crate::units::size;

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct GpuBalance {
    pub tensor_bytes: u64,
    /// What the caching allocator holds for later tensors.
    pub reserve_bytes: u64,
    /// The rest of the driver's count: contexts, code and other libraries' memory. `None` if that count was not read.
    pub other_bytes: Option<u64>,
}

impl GpuBalance {
    /// `None` unless PyTorch has used a GPU.
    pub(super) fn of(balances: &[Balance]) -> Option<Self> {
        let footprints = || balances.iter().map(|balance| balance.record.readings[balance.end].footprint);
        let tensor_bytes: u64 = footprints().map(|footprint| footprint.gpu_tensor_bytes).sum();
        let reserved: u64 = footprints().map(|footprint| footprint.gpu_reserved_bytes).sum();
        let by_driver =
            |balance: &Balance| Some(balance.record.gauge(Quantity::Device)?.values[balance.end] as u64);
        let total = balances.iter().filter_map(by_driver).reduce(|all, bytes| all + bytes);
        (reserved > 0).then(|| Self {
            tensor_bytes,
            reserve_bytes: reserved.saturating_sub(tensor_bytes),
            other_bytes: total.map(|total| total.saturating_sub(reserved)),
        })
    }

    pub(super) fn line(self) -> String {
        let total = self.tensor_bytes + self.reserve_bytes + self.other_bytes.unwrap_or(0);
        let other = self.other_bytes.map_or(String::new(), |bytes| format!(", other {}", size(bytes)));
        let [total, tensors, reserve] = [total, self.tensor_bytes, self.reserve_bytes].map(size);
        format!("{total} at the end: tensors {tensors}, PyTorch's reserve {reserve}{other}")
    }
}
