//! Stock candle-transformers as a subject, used as a server would: a long-lived clone for each slot.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
pub use candle_transformers::models::quantized_llama::MAX_SEQ_LEN;
use candle_transformers::models::quantized_llama::ModelWeights;

use super::{Error, Progress, Request, Setup, Subject};

struct Running {
    id: u64,
    /// The prompt at first, then the last token.
    input: Vec<u32>,
    position: usize,
    left: usize,
}

pub struct Candle {
    slots: Vec<(ModelWeights, Option<Running>)>,
}

impl Candle {
    pub fn load(model: &Path, setup: &mut Setup) -> Result<Self, Error> {
        let mut file = BufReader::new(File::open(model)?);
        let weights = ModelWeights::from_gguf(Content::read(&mut file)?, &mut file, &Device::Cpu)?;
        (setup.stage)("load");
        Ok(Self { slots: (0..setup.sequences).map(|_| (weights.clone(), None)).collect() })
    }
}

impl Subject for Candle {
    fn submit(&mut self, request: &Request) -> Result<(), Error> {
        let (_, slot) =
            self.slots.iter_mut().find(|(_, slot)| slot.is_none()).ok_or("every slot is taken")?;
        *slot = Some(Running {
            id: request.id,
            input: request.prompt.to_vec(),
            position: 0,
            left: request.gen_len,
        });
        Ok(())
    }

    /// The model takes one position for a whole batch, so the slots run in turn.
    fn step(&mut self, progress: &mut Progress) -> Result<(), Error> {
        for (model, slot) in &mut self.slots {
            let Some(running) = slot else { continue };
            let input = Tensor::new(running.input.as_slice(), &Device::Cpu)?.unsqueeze(0)?;
            let token = model.forward(&input, running.position)?.squeeze(0)?.argmax(0)?.to_scalar()?;
            progress.prefilled(if running.position == 0 { running.input.len() } else { 0 });
            progress.generated(running.id);
            running.position += running.input.len();
            (running.input, running.left) = (vec![token], running.left - 1);
            if running.left == 0 {
                progress.finished(running.id);
                *slot = None;
                model.clear_kv_cache();
            }
        }
        Ok(())
    }

    fn cancel(&mut self, id: u64) {
        for (model, slot) in &mut self.slots {
            if slot.take_if(|running| running.id == id).is_some() {
                model.clear_kv_cache();
            }
        }
    }
}
