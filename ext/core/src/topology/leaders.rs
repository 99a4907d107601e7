//! The order in which node leaders exchange the records of an agreement round.
//!
//! The first few exchange all that they have by recursive doubling. The others hang in trees below those, so that none has more
//! than four partners however many nodes there are.

const MOST_DOUBLING: usize = 8;
const CHILDREN: usize = 3;

/// One step of the exchange, with the leader of another node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hop {
    Give(usize),
    Add(usize),
    /// Takes all the records, its own among them.
    Adopt(usize),
}

/// How many of that many leaders take part in the recursive doubling.
fn doubling(count: usize) -> usize {
    MOST_DOUBLING.min(1 << count.ilog2())
}

/// `None` for a leader that takes part in it.
fn parent(index: usize, doubling: usize) -> Option<usize> {
    match index.checked_sub(2 * doubling) {
        Some(below) => Some(doubling + below / CHILDREN),
        None => index.checked_sub(doubling),
    }
}

/// The most hops that follow one another in a round.
pub fn longest_chain(count: usize) -> usize {
    let doubling = doubling(count);
    let depth = std::iter::successors(parent(count - 1, doubling), |&index| parent(index, doubling)).count();
    doubling.ilog2() as usize + 2 * depth
}

/// The steps of the leader with that index.
pub fn hops(leaders: &[usize], index: usize) -> Vec<Hop> {
    let doubling = doubling(leaders.len());
    let children =
        (doubling..leaders.len()).filter(|&child| parent(child, doubling) == Some(index)).map(|child| leaders[child]);
    let exchange = match parent(index, doubling) {
        Some(parent) => vec![Hop::Give(leaders[parent]), Hop::Adopt(leaders[parent])],
        None => {
            let partners = (0..doubling.ilog2()).map(|bit| leaders[index ^ 1 << bit]);
            partners.flat_map(|partner| [Hop::Give(partner), Hop::Add(partner)]).collect()
        }
    };
    children.clone().map(Hop::Add).chain(exchange).chain(children.map(Hop::Give)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn every_leader_ends_with_each_record_once_and_has_few_partners() {
        for count in (2..=70).chain([128, 333, ignis_plan::MAX_RANKS]) {
            let leaders: Vec<usize> = (0..count).collect();
            let mut states: Vec<_> = leaders.iter().map(|&me| (hops(&leaders, me), 0, vec![me])).collect();
            let mut in_flight = BTreeMap::new();
            for me in leaders.iter().copied().cycle().take(60 * count) {
                let (hops, done, encoded) = &mut states[me];
                match hops.get(*done) {
                    Some(&Hop::Give(to)) => assert!(in_flight.insert((me, to), encoded.clone()).is_none()),
                    Some(&Hop::Add(from)) if in_flight.contains_key(&(from, me)) => {
                        encoded.extend(&in_flight[&(from, me)])
                    }
                    Some(&Hop::Adopt(from)) if in_flight.contains_key(&(from, me)) => {
                        *encoded = in_flight[&(from, me)].clone()
                    }
                    _ => continue,
                }
                *done += 1;
            }
            for (hops, done, mut encoded) in states {
                encoded.sort_unstable();
                assert!(done == hops.len() && encoded == leaders && hops.len() <= 8);
            }
        }
    }
}
