//! Counts each call, and logs and traces it if the environment asks.

use super::Options;
use super::body::Body;
use super::request::{Kind, Ranks, Request};
use crate::memory::Span;
use crate::observe::{Call, Level, Log, Stats, Tracks};
use ignis_error::Result;
use serde_json::{Value, json};
use std::ops::Range;
use std::sync::Arc;

pub struct Observer {
    pub stats: Arc<Stats>,
    ranks: Range<usize>,
    /// Only for a log of every call.
    log: Option<Log>,
    tracks: Option<Tracks>,
}

/// A call as it is observed.
#[derive(Clone, Copy)]
pub enum Seen<'a> {
    Request(&'a Request<'a>),
    Barrier,
    Values { bytes: usize },
}

impl Observer {
    pub fn new(options: &Options, ranks: &Ranks) -> Self {
        let (own, level) = (ranks.first..ranks.first + ranks.devices.len(), options.settings.log);
        Self {
            stats: Stats::new().into(),
            log: (level == Level::Debug).then(|| Log::new(level, own.start)),
            tracks: options.trace.as_ref().map(|file| Tracks::new(file, ranks.process, own.clone(), ranks.size)),
            ranks: own,
        }
    }

    #[inline]
    pub fn watch<T>(&self, seen: Seen, body: &mut Body, run: impl FnOnce(&mut Body) -> Result<T>) -> Result<T> {
        let start = (self.log.is_some() || self.tracks.is_some()).then(|| self.begin(seen));
        body.begin(Some(seen.call()));
        let outcome = self.stats.count(seen.call(), seen.bytes(), || run(body));
        if let Some(start) = start {
            self.end(seen, start, outcome.as_ref().err(), body);
        }
        outcome
    }

    /// The line comes first, so that the last one names a call that is stuck.
    #[cold]
    fn begin(&self, seen: Seen) -> f64 {
        self.log.iter().for_each(|log| log.say(Level::Debug, format_args!("{} {}", seen.call(), seen.details())));
        self.tracks.as_ref().map_or(0.0, Tracks::now)
    }

    #[cold]
    fn end(&self, seen: Seen, start: f64, error: Option<&ignis_error::Error>, body: &mut Body) {
        let Some(tracks) = &self.tracks else { return };
        let mut details = seen.details();
        error.into_iter().for_each(|error| details["error"] = error.to_string().into());
        let ranks = self.ranks.clone().filter(|&rank| seen.involves(rank));
        tracks.add(ranks, seen.call().name(), start, &details, body.waits());
    }

    pub fn flush(&self) {
        self.tracks.iter().for_each(Tracks::flush);
    }
}

impl Seen<'_> {
    fn call(self) -> Call {
        match self {
            Self::Request(request) => request.kind.call(),
            Self::Barrier => Call::Barrier,
            Self::Values { .. } => Call::Values,
        }
    }

    /// The bytes of this process's inputs, or of its outputs if it only receives.
    fn bytes(self) -> usize {
        match self {
            Self::Request(Request { inputs: [], outputs: spans, .. } | Request { inputs: spans, .. }) => {
                spans.iter().map(Span::bytes).sum()
            }
            Self::Barrier => 0,
            Self::Values { bytes } => bytes,
        }
    }

    fn involves(self, rank: usize) -> bool {
        match self {
            Self::Request(Request { kind: Kind::SendRecv(pair), .. }) => [pair.from, pair.to].contains(&rank),
            Self::Request(Request { kind: Kind::Exchange { sends, recvs }, .. }) => {
                sends.iter().any(|pair| pair.from == rank) || recvs.iter().any(|pair| pair.to == rank)
            }
            _ => true,
        }
    }

    fn details(self) -> Value {
        let mut details = json!({ "bytes": self.bytes() });
        let Self::Request(request) = self else { return details };
        let dtype = request.inputs.iter().chain(request.outputs).next().and_then(|span| span.dtype).or(request.dtype);
        let more = [
            ("tensors", Some(request.inputs.len().into())),
            ("dtype", dtype.map(|dtype| dtype.name().into())),
            ("op", request.kind.collective().folds().then(|| request.op.name().into())),
            ("root", request.kind.root().map(Value::from)),
            ("algorithm", request.algorithm.as_ref().map(|method| method.name().into())),
            ("streamed", (!request.order.waits()).then_some(true.into())),
        ];
        more.into_iter().filter_map(|(key, value)| Some((key, value?))).for_each(|(key, value)| details[key] = value);
        details
    }
}
