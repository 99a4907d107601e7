//! What a program can see of its calls: their counts, a log of choices, and a trace.

mod latest;
mod log;
mod stats;
mod trace;

pub use latest::Latest;
pub use log::{Level, Log};
pub use stats::{Stats, Totals};
pub use trace::{TraceFile, Tracks, Waits, flush_traces};

use ignis_plan::named;

named!(Call {
    AllReduce => "all_reduce", Broadcast => "broadcast", Reduce => "reduce", AllGather => "all_gather",
    ReduceScatter => "reduce_scatter", AllToAll => "all_to_all", Gather => "gather", Scatter => "scatter",
    SendRecv => "send_recv", Send => "send", Recv => "recv", Exchange => "exchange", Barrier => "barrier",
    Values => "values", Group => "group",
});
