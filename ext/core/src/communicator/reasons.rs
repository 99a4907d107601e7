//! Says in the log how calls run, and why.

use super::Method;
use super::planner::Planner;
use super::request::Kind;
use crate::memory::Device;
use crate::observe::Level;
use crate::transport::{self, pinned};
use ignis_error::Result;
use ignis_plan::job::Job;
use ignis_plan::{Collective, Reduction};

impl Planner {
    /// `why_staged` is what the processes have found out about the links that they cannot map.
    pub fn log_start(&self, processes: usize, why_staged: Option<&str>) {
        if !self.log.is_on() {
            return;
        }
        let (devices, mut distinct) = (self.selector.devices(), vec![]);
        for device in devices.iter().map(Device::to_string) {
            distinct.extend((!distinct.contains(&device)).then_some(device));
        }
        let count = |number: usize, one: &str, many: &str| format!("{number} {}", if number == 1 { one } else { many });
        let (ranks, processes) = (count(devices.len(), "rank", "ranks"), count(processes, "process", "processes"));
        self.log.say(Level::Info, format_args!("{ranks} in {processes}, on {}", distinct.join(", ")));
        if let Some((cluster, ucx)) = self.selector.cluster().zip(self.ucx.as_ref()) {
            let (nodes, over) = (cluster.nodes.len(), ucx.transports.join(", "));
            self.log.say(Level::Info, format_args!("{nodes} nodes, joined by UCX {} over {over}", ucx.version));
        }
        for link in transport::all_links() {
            if let Some((from, to)) =
                self.selector.typical_pairs().find(|&(from, to)| self.selector.link(from, to) == link)
            {
                let why = why_staged.filter(|_| pinned::LINKS.contains(link)).unwrap_or(link.reason);
                self.log.say(
                    Level::Info,
                    format_args!("transport :{}, as from rank {from} to {to}, because {why}", link.name),
                );
            }
        }
    }

    /// Once for each kind of call and power of two in size. `note` says what becomes of the tensors.
    pub fn log_choice(
        &mut self,
        kind: Kind,
        job: &Job,
        asked: Option<&Method>,
        chosen: &Method,
        note: &str,
    ) -> Result<()> {
        let why = |planner: &mut Self| Ok(planner.why_chosen(job, asked)? + note);
        self.log_call(kind, job, chosen, format_args!("{asked:?} {note}"), why)
    }

    /// The same for a call that goes through slots.
    pub fn log_slots(&mut self, kind: Kind, job: &Job) -> Result<()> {
        let why = |_: &mut Self| Ok("with a process a GPU, one kernel moves any tensor through slots".into());
        self.log_call(kind, job, &Method::DIRECT, format_args!("slots"), why)
    }

    /// The same for a call that goes through the switch.
    pub(super) fn log_multicast(&mut self, kind: Kind, job: &Job, asked: Option<&Method>) -> Result<()> {
        let why = if asked.is_some() { "the call asks for it" } else { "it is the winner in IGNIS_TUNING" };
        self.log_call(kind, job, &Method::Multicast, format_args!("{asked:?}"), |_| Ok(why.into()))
    }

    pub(super) fn log_no_multicast(&mut self, kind: Kind, reason: &str) {
        let line = format!("{} does not take :multicast, because {reason}", kind.name());
        if self.log.is_on() && self.log.is_new(line.clone()) {
            self.log.say(Level::Info, line);
        }
    }

    /// Calls that differ in `variant` are logged apart.
    fn log_call(
        &mut self,
        kind: Kind,
        job: &Job,
        chosen: &Method,
        variant: std::fmt::Arguments,
        why: impl FnOnce(&mut Self) -> Result<String>,
    ) -> Result<()> {
        if !self.log.is_on() || job.is_idle() {
            return Ok(());
        }
        let bytes = job.transfers().map(|transfer| transfer.bytes).sum::<usize>();
        let what = job.reduction.map_or(String::new(), |Reduction { dtype, op, .. }| format!(" ({dtype}, :{op})"));
        if !self.log.is_new(format!("{} {what} {} {chosen} {variant}", kind.name(), bytes.ilog2())) {
            return Ok(());
        }
        let explained = if kind == Kind::Group { job.collective.into() } else { kind };
        let transports = self.transports(self.demand(explained, chosen)?.as_ref());
        let transports: Vec<String> = transports.iter().map(|transport| format!(":{transport}")).collect();
        let why = why(self)?;
        let over = transports.join(" and ");
        self.log.say(
            Level::Info,
            format_args!("{} of {bytes} bytes{what}: algorithm {chosen} over {over}, because {why}", kind.name()),
        );
        Ok(())
    }

    fn why_chosen(&mut self, job: &Job, asked: Option<&Method>) -> Result<String> {
        Ok(match asked {
            Some(Method::Custom(_)) => "the call asks for it",
            _ if job.collective == Collective::AllToAll => "a relay could only add traffic",
            Some(_) => "the call asks for it",
            None if self.selector.one_memory() => "all ranks share one memory, where nothing moves fewer bytes",
            None if !self.weighs_costs() => "it folds in rank order, as reproducible: true and staged processes need",
            None if self.would_round(job.reduction) => "a relay would lose precision at each hop",
            None if self.takes_slots(job.collective, job.part_bytes()) => "it is short, and each process has a GPU",
            None if self.tuned(job.collective, job.part_bytes()).is_some() => "it is the winner in IGNIS_TUNING",
            None => {
                let times = self.times(job.collective, job.part_bytes())?;
                let times = Vec::from_iter(times.iter().map(|(algorithm, time)| format!(":{algorithm} {time:.1} us")));
                return Ok(format!("the cost model predicts {}", times.join(", ")));
            }
        }
        .into())
    }
}
