//! Requests to a hub, under the variables that its own clients read.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use crate::error::{Error, Result, invalid};
use crate::files::{self, env_path, is_plain_name};

const MAX_REDIRECTS: usize = 5;
/// How often a busy hub is asked again, and the longest that it may ask to be waited for.
const RETRIES: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub(super) struct Client {
    pub endpoint: String,
    token: Option<String>,
    agent: Agent,
}

/// What the hub says about a file.
pub(super) struct Remote {
    pub url: String,
    pub commit: String,
    /// The SHA-256 of a large file; a Git object id otherwise.
    pub etag: String,
    pub size: Option<u64>,
}

fn env_text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn home() -> Result<std::path::PathBuf> {
    env_path("HF_HOME").map_or_else(|| files::user_cache().map(|base| base.join("huggingface")), Ok)
}

pub(super) fn failed(url: &str, cause: impl ToString) -> Error {
    Error::Download { url: url.into(), cause: cause.to_string() }
}

/// The scheme and the host.
fn origin(url: &str) -> &str {
    &url[..url.match_indices('/').nth(2).map_or(url.len(), |(at, _)| at)]
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// It is in seconds, or a date.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let text = header(response, "retry-after")?;
    let until = || {
        Some(
            jiff::fmt::rfc2822::parse(text)
                .ok()?
                .timestamp()
                .duration_since(jiff::Timestamp::now())
                .try_into()
                .unwrap_or_default(),
        )
    };
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

/// The hub's `RateLimit: "api";r=0;t=55` gives the requests that remain, and the seconds until there are more.
fn rate_limit_reset(response: &Response<Body>) -> Option<Duration> {
    let reset = |policy: &str| {
        let number =
            |name| policy.split(';').find_map(|part| part.trim().strip_prefix(name)?.parse::<u64>().ok());
        number("t=").filter(|_| number("r=") == Some(0))
    };
    header(response, "ratelimit")?.split(',').filter_map(reset).max().map(Duration::from_secs)
}

impl Client {
    pub fn new() -> Self {
        let saved = || {
            fs::read_to_string(env_path("HF_TOKEN_PATH").or_else(|| Some(home().ok()?.join("token")))?).ok()
        };
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but its successor takes minutes to build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .user_agent(concat!("plateau/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_secs(120)))
            .timeout_per_read(Some(Duration::from_secs(120)));
        Self {
            endpoint: env_text("HF_ENDPOINT")
                .map_or("https://huggingface.co".into(), |endpoint| endpoint.trim_end_matches('/').into()),
            token: env_text("HF_TOKEN")
                .or_else(saved)
                .map(|token| token.trim().to_owned())
                .filter(|token| !token.is_empty()),
            agent: agent.build().into(),
        }
    }

    /// ureq would go round a proxy that it does not understand.
    fn may_connect(url: &str) -> Result<()> {
        if matches!(
            env_text("HF_HUB_OFFLINE").map(|value| value.to_lowercase()).as_deref(),
            Some("1" | "true" | "yes" | "on")
        ) {
            return Err(failed(url, "it is not in the cache, and HF_HUB_OFFLINE is set"));
        }
        let names = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];
        match names.into_iter().find_map(|name| Some((name, env_text(name)?))) {
            Some((name, proxy)) if Proxy::new(&proxy).is_err() => {
                Err(invalid!("{name} is not the address of an HTTP or SOCKS proxy"))
            }
            _ => Ok(()),
        }
    }

    /// A GET follows redirects, and ureq does not pass the token on then.
    fn send(&self, method: Method, url: &str, from: u64) -> Result<Response<Body>> {
        Self::may_connect(url)?;
        for attempt in 0.. {
            let mut request =
                Request::builder().method(&method).uri(url).header("accept-encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| origin(url) == origin(&self.endpoint)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if from > 0 {
                request = request.header("range", format!("bytes={from}-"));
            }
            let request = self.agent.configure_request(request.body(()).map_err(|cause| failed(url, cause))?);
            let request = if method == Method::HEAD {
                request.max_redirects(0).max_redirects_will_error(false)
            } else {
                request
            };
            let response = self.agent.run(request.build()).map_err(|cause| failed(url, cause))?;
            let asked = retry_after(&response).max(rate_limit_reset(&response));
            let (status, wait) = (response.status(), asked.unwrap_or(Duration::from_secs(1 << attempt)));
            match status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
                false => return Ok(response),
                true if attempt == RETRIES || wait > LONGEST_WAIT => {
                    return Err(Error::Refused {
                        url: url.into(),
                        cause: format!("HTTP {status}; try again later"),
                    });
                }
                true => eprintln!("the hub answered HTTP {status}; trying again in {} s", wait.as_secs()),
            }
            std::thread::sleep(wait);
        }
        unreachable!()
    }

    fn refusal(&self, url: &str, response: &Response<Body>) -> Error {
        let advice = match (response.status().as_u16(), &self.token) {
            (401, Some(_)) => {
                "; the token is invalid or has expired: run `hf auth login` again, or change HF_TOKEN"
            }
            (403, Some(_)) => "; the token has no access: accept the model's terms on its page",
            (404, Some(_)) => "; check the name, and that the token has access",
            (401 | 403 | 404, None) => "; check the name, and set HF_TOKEN if the model is private or gated",
            _ => "",
        };
        Error::Refused { url: url.into(), cause: format!("HTTP {}{advice}", response.status().as_u16()) }
    }

    /// The body from byte `from` on, or whole if the status is not 206.
    pub fn get(&self, url: &str, from: u64) -> Result<Response<Body>> {
        let response = self.send(Method::GET, url, from)?;
        if response.status().is_success() { Ok(response) } else { Err(self.refusal(url, &response)) }
    }

    /// `None` if the repository has no such file.
    pub fn describe(&self, mut url: String) -> Result<Option<Remote>> {
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(Method::HEAD, &url, 0)?;
            let header = |name: &str| header(&response, name);
            let (etag, commit) = (
                header("x-linked-etag").or(header("etag")).unwrap_or_default(),
                header("x-repo-commit").unwrap_or_default(),
            );
            let etag = etag.trim_start_matches("W/").trim_matches('"');
            match (response.status().as_u16(), header("location")) {
                (300..=399, Some(moved)) if moved.starts_with('/') => {
                    url = format!("{}{moved}", origin(&url))
                }
                // The hub's own reply has the checksum, and the storage that it redirects to does not. A mirror's has none.
                (300..=399, Some(moved)) if header("x-linked-etag").is_none() => url = moved.into(),
                (status @ 200..=399, _) if is_plain_name(etag) && is_plain_name(commit) => {
                    let size = header("x-linked-size").or(header("content-length").filter(|_| status == 200));
                    return Ok(Some(Remote {
                        size: size.and_then(|size| size.parse().ok()),
                        url,
                        commit: commit.into(),
                        etag: etag.into(),
                    }));
                }
                (200..=399, _) => {
                    return Err(failed(&url, "the reply lacks a hub's ETag and X-Repo-Commit headers"));
                }
                (404, _) if header("x-error-code") != Some("RepoNotFound") => return Ok(None),
                _ => return Err(self.refusal(&url, &response)),
            }
        }
        Err(failed(&url, "too many redirects"))
    }
}
