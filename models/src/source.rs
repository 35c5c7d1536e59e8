//! The things that `--model` can name, and how each becomes a GGUF file.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::convert::{self, Checkpoint};
use crate::error::{Error, Result, invalid};
use crate::files::is_plain_name;
use crate::gguf::{self, Gguf};
use crate::hub::Repo;
use crate::{Blueprint, Outline, OutputFile, Tokenizer, checkpoint, files, synthetic};

pub const DEFAULT_MODEL: &str = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";

/// Part of the name of every cached model. Raise it when the bytes written for the same input change.
const CACHE_VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// A GGUF file, or a folder of safetensors.
    Path(PathBuf),
    /// `hf:OWNER/REPO`, which holds safetensors, or `hf:OWNER/REPO/FILE.gguf`.
    Hub { repo: String, file: Option<String> },
    /// `hf:OWNER/REPO:Q4_K_M`, or a repository with GGUF in its name alone, for its usual file.
    Quantised { repo: String, tag: Option<String> },
    /// `synthetic:NAME`.
    Synthetic(String),
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(name) = text.strip_prefix("synthetic:") {
            return synthetic::blueprint(name).map(|_| Self::Synthetic(name.into()));
        }
        let Some(name) = text.strip_prefix("hf:") else { return Ok(Self::Path(text.into())) };
        let (name, tag) = name.split_once(':').map_or((name, None), |(name, tag)| (name, Some(tag)));
        let parts: Vec<&str> = name.trim_end_matches('/').split('/').collect();
        match &parts[..] {
            [owner, repo]
                if parts.iter().chain(&tag).all(|part| is_plain_name(part))
                    && (tag.is_some() || repo.to_lowercase().contains("gguf")) =>
            {
                Ok(Self::Quantised {
                    repo: format!("{owner}/{repo}"),
                    tag: tag.filter(|tag| *tag != "latest").map(String::from),
                })
            }
            [owner, repo, file @ ..]
                if parts.iter().all(|part| is_plain_name(part))
                    && tag.is_none()
                    && file.last().is_none_or(|file| file.ends_with(".gguf")) =>
            {
                Ok(Self::Hub {
                    repo: format!("{owner}/{repo}"),
                    file: (!file.is_empty()).then(|| file.join("/")),
                })
            }
            _ => Err(invalid!(
                "{text:?} is not of the form hf:OWNER/REPO, hf:OWNER/REPO:Q4_K_M or hf:OWNER/REPO/FILE.gguf"
            )),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => write!(f, "{}", path.display()),
            Self::Hub { repo, file: None } => write!(f, "hf:{repo}"),
            Self::Hub { repo, file: Some(file) } => write!(f, "hf:{repo}/{file}"),
            Self::Quantised { repo, tag } => {
                write!(f, "hf:{repo}{}", tag.as_ref().map_or(String::new(), |tag| format!(":{tag}")))
            }
            Self::Synthetic(name) => write!(f, "synthetic:{name}"),
        }
    }
}

impl Source {
    /// The model's GGUF file, downloaded, converted or generated if this is its first use.
    pub fn fetch(&self) -> Result<PathBuf> {
        if let Self::Synthetic(name) = self {
            let blueprint = synthetic::blueprint(name)?;
            let stem = format!("{}-v{CACHE_VERSION}", blueprint.name);
            return files::cached_model(&stem, |out| synthetic::write(&blueprint, out));
        }
        let Some(checkpoint) = self.checkpoint()? else { return self.gguf_file() };
        let stem = format!(
            "{}-{}-{}-v{CACHE_VERSION}",
            self.short_name(),
            checkpoint.fingerprint(),
            checkpoint.type_name()
        );
        files::cached_model(&stem, |out| checkpoint.write(out))
    }

    /// Writes the model to `out` as q8_0, or an encoder as f16, without going through the cache of converted models.
    pub fn convert(&self, out: &OutputFile) -> Result<()> {
        if let Self::Synthetic(name) = self {
            let blueprint = synthetic::blueprint(name)?;
            return out.write(|out| synthetic::write(&blueprint, out));
        }
        match self.checkpoint()? {
            Some(checkpoint) => out.write(|out| checkpoint.write(out)),
            None => {
                Gguf::open(&self.gguf_file()?)?;
                Err(invalid!("{self} is a GGUF file already; convert takes safetensors or a synthetic model"))
            }
        }
    }

    /// The user's own files that the model is read from.
    pub fn files(&self) -> Vec<PathBuf> {
        match self {
            Self::Path(folder) if folder.is_dir() => checkpoint::input_files(folder),
            Self::Path(path) => {
                let parts = gguf::shard_names(&path.to_string_lossy()).unwrap_or_default();
                parts.into_iter().map(PathBuf::from).chain([path.clone()]).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The model's shape, without generating or downloading weights.
    pub fn blueprint(&self) -> Result<Blueprint> {
        match self {
            Self::Synthetic(name) => synthetic::blueprint(name),
            Self::Hub { repo, file: None } => {
                convert::blueprint(&Repo::new(repo)?.config()?, &self.short_name())
            }
            Self::Path(folder) if folder.is_dir() => convert::blueprint(folder, &self.short_name()),
            Self::Path(_) => {
                let path = self.gguf_file()?;
                Blueprint::from_gguf(&Gguf::open(&path)?, &self.short_name()).map_err(Error::in_file(&path))
            }
            Self::Hub { .. } | Self::Quantised { .. } => {
                let (path, file) = self.gguf_headers()?;
                Blueprint::from_gguf(&file, &self.short_name()).map_err(Error::in_file(&path))
            }
        }
    }

    /// As [`Self::blueprint`], but for most decoders that the engine cannot run too, and from no more of a GGUF file than its header.
    pub fn outline(&self) -> Result<Outline> {
        let name = self.short_name();
        match self {
            Self::Synthetic(name) => Ok(Outline::of(synthetic::blueprint(name)?, None)),
            Self::Hub { repo, file: None } => convert::outline(&Repo::new(repo)?.config()?, &name),
            Self::Path(folder) if folder.is_dir() => convert::outline(folder, &name),
            _ => {
                let (path, file) = self.gguf_headers()?;
                Outline::from_gguf(&file, &name).map_err(Error::in_file(&path))
            }
        }
    }

    /// A GGUF file's is read from its header, so it may have any architecture.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        if !self.is_gguf_on_hub() {
            return Tokenizer::open(&self.fetch()?);
        }
        let (path, file) = self.gguf_headers()?;
        Tokenizer::from_metadata(&file.metadata).map_err(Error::in_file(&path))
    }

    fn is_gguf_on_hub(&self) -> bool {
        matches!(self, Self::Hub { file: Some(_), .. } | Self::Quantised { .. })
    }

    /// The repository and the name of a GGUF file that is on a hub.
    fn hub_file(&self) -> Result<Option<(Repo, String)>> {
        Ok(match self {
            Self::Hub { repo, file: Some(file) } => Some((Repo::new(repo)?, file.clone())),
            Self::Quantised { repo, tag } => {
                let repo = Repo::new(repo)?;
                let name = repo.gguf_name(tag.as_deref())?;
                Some((repo, name))
            }
            _ => None,
        })
    }

    fn gguf_headers(&self) -> Result<(PathBuf, Gguf)> {
        match self.hub_file()? {
            Some((repo, name)) => Ok((name.clone().into(), repo.gguf_headers(&name)?)),
            None => self.gguf_file().and_then(|path| Ok((path.clone(), Gguf::headers(&path, files::map)?))),
        }
    }

    fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let folder = match self {
            Self::Hub { repo, file: None } => {
                // An unsupported model is refused from its config, before its weights are downloaded.
                let (config, repo) = (self.blueprint()?.config, Repo::new(repo)?);
                let snapshot = repo.checkpoint()?;
                if config.family.is_encoder() && config.classifier.is_none() {
                    repo.add_pooling(&snapshot);
                }
                snapshot
            }
            Self::Path(folder) if folder.is_dir() => folder.clone(),
            _ => return Ok(None),
        };
        Checkpoint::open(&folder, &self.short_name()).map(Some)
    }

    fn gguf_file(&self) -> Result<PathBuf> {
        if let Some((repo, name)) = self.hub_file()? {
            let can_run = |file: Gguf| {
                Blueprint::from_gguf(&file, &name)?;
                Tokenizer::from_metadata(&file.metadata).map(drop)
            };
            // A model that cannot run is refused from its header, before its weights are downloaded.
            return repo
                .gguf(&name, || can_run(repo.gguf_headers(&name)?).map_err(Error::in_file(name.as_ref())));
        }
        match self {
            Self::Path(path) if path.extension().is_some_and(|extension| extension == "safetensors") => {
                Err(invalid!("{self} is not a GGUF file: give the folder that holds it and its config.json"))
            }
            Self::Path(path) if path.exists() => Ok(path.clone()),
            _ => Err(invalid!(
                "there is no model at {self}: give a GGUF file, a folder of safetensors, hf:OWNER/REPO or synthetic:tiny"
            )),
        }
    }

    fn short_name(&self) -> String {
        let path = match self {
            Self::Path(path) => path.canonicalize().unwrap_or_else(|_| path.clone()),
            Self::Hub { repo: name, .. } | Self::Quantised { repo: name, .. } | Self::Synthetic(name) => {
                Path::new(name).into()
            }
        };
        path.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(".gguf").into()
    }
}
