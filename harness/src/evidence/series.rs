//! Storage for samples that is resident before the first one, so the probe never sees itself.

/// An empty vector whose whole capacity has been touched.
pub(crate) fn resident<T>(capacity: usize) -> Vec<T> {
    let mut storage = Vec::with_capacity(capacity);
    storage.spare_capacity_mut().fill_with(std::mem::MaybeUninit::zeroed);
    std::hint::black_box(storage)
}

/// Keeps every sample while there is room. After that it keeps every second one, then every fourth and
/// so on, with the newest always last, so a run of any length fits.
pub(crate) struct Series<T> {
    samples: Vec<T>,
    capacity: usize,
    stride: u64,
    seen: u64,
}

impl<T> Series<T> {
    pub fn with_capacity(capacity: usize) -> Self {
        let capacity = capacity.max(2).next_multiple_of(2);
        Self { samples: resident(capacity), capacity, stride: 1, seen: 0 }
    }

    pub fn push(&mut self, sample: T) {
        if self.seen > 0 && !(self.seen - 1).is_multiple_of(self.stride) {
            self.samples.pop();
        }
        if self.samples.len() == self.capacity {
            let mut keep = false;
            self.samples.retain(|_| {
                keep = !keep;
                keep
            });
            self.stride *= 2;
        }
        self.samples.push(sample);
        self.seen += 1;
    }

    pub fn into_vec(mut self) -> Vec<T> {
        self.samples.shrink_to_fit();
        self.samples
    }
}

#[cfg(test)]
mod tests {
    use super::Series;

    #[test]
    fn a_long_run_is_thinned_evenly_in_place() {
        let mut series = Series::with_capacity(8);
        let storage = series.samples.as_ptr();
        (0..8).for_each(|sample| series.push(sample));
        assert_eq!(series.samples, [0, 1, 2, 3, 4, 5, 6, 7]);
        (8..27).for_each(|sample| series.push(sample));
        assert_eq!(series.samples, [0, 4, 8, 12, 16, 20, 24, 26]);
        assert_eq!(series.samples.as_ptr(), storage);
    }
}
