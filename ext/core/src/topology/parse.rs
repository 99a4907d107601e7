//! Reads the table that `nvidia-smi topo -m` prints.

use super::{Distance, Matrix, Path};
use ignis_error::{Error, Result, bail};

const MOST_GPUS: usize = 256;

impl Matrix {
    /// The table does not say whether peer access works, so `p2p` does. Columns and rows of other devices,
    /// the legend, terminal escapes and the tables of `nvidia-smi topo -p2p` are passed over.
    pub fn parse(text: &str, p2p: bool) -> Result<Self> {
        let text = without_escapes(text.trim_start_matches('\u{feff}'));
        let lines = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let lines: Vec<_> = lines.filter(|cells| cells.first().is_some_and(|cell| gpu_id(cell).is_some())).collect();
        let mut tables = lines.chunk_by(|_, next| !is_header(next)).filter(|table| !is_about_peer_access(table));
        let Some(table @ [header, lines @ ..]) = tables.next() else {
            bail!(Topology, "The text has no GPU table. Pass the output of `nvidia-smi topo -m`, in UTF-8.");
        };
        let ids: Vec<usize> = header.iter().map_while(|cell| gpu_id(cell)).collect();
        if ids.len() > 1 && tables.any(|other| other != table) {
            bail!(Topology, "The text has several GPU tables that differ. Pass one machine's.");
        }
        if ids.len() > MOST_GPUS || (1..ids.len()).any(|index| ids[..index].contains(&ids[index])) {
            bail!(Topology, "The table's header must name each GPU once, and at most {MOST_GPUS}");
        }

        let mut rows = vec![None; ids.len()];
        for cells in lines {
            let Some(id) = gpu_id(cells[0]) else { continue };
            let Some(row) = ids.iter().position(|&known| known == id).filter(|&row| rows[row].is_none()) else {
                bail!(Topology, "The table has a row for GPU{id} that is repeated or missing from its header");
            };
            if cells.len() <= ids.len() || cells[1 + row] != "X" {
                bail!(Topology, "The row for GPU{id} needs {} cells, with X in its own column", ids.len());
            }
            rows[row] = Some(cells);
        }
        let rows = rows
            .into_iter()
            .zip(&ids)
            .map(|(row, id)| row.ok_or_else(|| Error::Topology(format!("The table has no row for GPU{id}"))));
        let rows: Vec<_> = rows.collect::<Result<_>>()?;

        Self::build(&ids, |from, to| {
            let cell = rows[from][1 + to];
            let Some(distance) = distance(cell) else {
                bail!(
                    Topology,
                    "Unknown link {cell:?} from GPU{} to GPU{}: expected NV#, PIX, PXB, PHB, NODE or SYS",
                    ids[from],
                    ids[to]
                );
            };
            Ok(Path { distance, p2p, native_atomics: p2p && matches!(distance, Distance::Nvlink(_)) })
        })
    }
}

fn is_header(cells: &[&str]) -> bool {
    !cells.iter().any(|cell| *cell == "X" || distance(cell).is_some())
}

fn is_about_peer_access(table: &[Vec<&str>]) -> bool {
    table.iter().flatten().any(|cell| ["OK", "CNS", "GNS", "TNS", "NS", "DR", "U"].contains(cell))
}

fn gpu_id(cell: &str) -> Option<usize> {
    cell.strip_prefix("GPU")?.parse::<u16>().ok().map(usize::from)
}

fn distance(cell: &str) -> Option<Distance> {
    Some(match cell {
        "PIX" => Distance::Switch,
        "PXB" => Distance::Switches,
        "PHB" => Distance::HostBridge,
        "NODE" => Distance::Node,
        "SYS" | "SOC" => Distance::System,
        _ => Distance::Nvlink(cell.strip_prefix("NV")?.parse().ok().filter(|&links| links > 0)?),
    })
}

/// The header is underlined even when piped, and a paste may lose the escape character itself.
fn without_escapes(text: &str) -> String {
    text.replace('\u{1b}', "").replace("[4m", "").replace("[0m", "")
}
