//! Vector clocks that are cheap to copy.

use std::rc::Rc;

/// For each lane, the last of its steps that is known to have happened.
#[derive(Clone)]
pub struct Clock {
    lane: usize,
    /// Kept apart from `others`, which then changes only at a wait and is shared until then.
    now: u32,
    others: Option<Rc<Vec<u32>>>,
    lanes: usize,
}

/// One step of one lane.
#[derive(Clone, Copy)]
pub struct Moment {
    lane: usize,
    time: u32,
}

impl Clock {
    pub fn for_lanes(lanes: usize) -> Vec<Self> {
        (0..lanes).map(|lane| Self { lane, now: 1, others: None, lanes }).collect()
    }

    pub fn tick(&mut self) {
        self.now += 1;
    }

    pub fn moment(&self) -> Moment {
        Moment { lane: self.lane, time: self.now }
    }

    pub fn follows(&self, moment: Moment) -> bool {
        moment.lane == self.lane || self.others.as_ref().is_some_and(|others| others[moment.lane] >= moment.time)
    }

    pub fn join(&mut self, sender: &Self) {
        let mine = Rc::make_mut(self.others.get_or_insert_with(|| Rc::new(vec![0; self.lanes])));
        if let Some(theirs) = &sender.others {
            mine.iter_mut().zip(theirs.iter()).for_each(|(mine, theirs)| *mine = (*mine).max(*theirs));
        }
        mine[sender.lane] = mine[sender.lane].max(sender.now);
    }
}
