//! A model's hyperparameters as the keys of a GGUF file.

mod read;
mod unknown;
mod write;
