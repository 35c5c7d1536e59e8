//! What will fit and how fast it will run, from a model's shape alone.

mod answer;
mod calibration;
mod device;
mod disk;
mod memory;
mod question;
mod speed;
mod text;

pub(crate) use answer::{Commands, Plan};
pub(crate) use calibration::Calibration;
pub(crate) use device::Device;
pub(crate) use question::Question;
