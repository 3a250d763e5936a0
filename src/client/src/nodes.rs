//! The addresses that a client was given, and which of them it uses now.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use url::{Host, Url};

use crate::{ClientOptions, Error};

#[derive(Debug)]
pub(crate) struct Nodes {
    urls: Vec<Url>,
    current: AtomicUsize,
}

fn is_local(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(ip)) => ip.is_loopback(),
        Some(Host::Ipv6(ip)) => ip.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

fn parse(target: &str, options: &ClientOptions) -> Result<Url, Error> {
    let with_scheme =
        if target.contains("://") { target.to_owned() } else { format!("http://{target}") };
    let url = Url::parse(&with_scheme)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && url.has_host());
    let url = url.ok_or_else(|| {
        Error::InvalidArgument(format!(
            "{target:?} is not a broker's address, such as http://127.0.0.1:9101"
        ))
    })?;
    if options.api_key.is_some()
        && url.scheme() != "https"
        && !is_local(&url)
        && !options.allow_plain_http
    {
        let origin = url.origin().ascii_serialization();
        return Err(Error::InvalidArgument(format!(
            "the API key would go to {origin} unencrypted; use https://, or allow plain HTTP explicitly"
        )));
    }
    Ok(url)
}

impl Nodes {
    /// `targets` are separated by commas.
    pub fn new(targets: &str, options: &ClientOptions) -> Result<Self, Error> {
        let urls = targets
            .trim_end_matches([',', ' '])
            .split(',')
            .map(|target| parse(target.trim(), options));
        Ok(Self { urls: urls.collect::<Result<_, _>>()?, current: AtomicUsize::new(0) })
    }

    pub fn count(&self) -> usize {
        self.urls.len()
    }

    /// The same addresses, for calls that choose their node apart from the others.
    pub fn starting_at(&self, number: usize) -> Self {
        Self { urls: self.urls.clone(), current: number.into() }
    }

    pub fn go_to(&self, number: usize) {
        self.current.store(number, Relaxed);
    }

    pub fn has_tls(&self) -> bool {
        self.urls.iter().any(|url| url.scheme() == "https")
    }

    pub fn are_local(&self) -> bool {
        self.urls.iter().all(is_local)
    }

    pub fn current(&self) -> (usize, &Url) {
        let number = self.current.load(Relaxed);
        (number, &self.urls[number])
    }

    /// Moves on to the next, unless another call has left `number` already.
    pub fn leave(&self, number: usize) {
        let _ =
            self.current.compare_exchange(number, (number + 1) % self.urls.len(), Relaxed, Relaxed);
    }
}
