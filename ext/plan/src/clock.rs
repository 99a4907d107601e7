//! Vector clocks that are cheap to copy.

use crate::Plan;
use std::rc::Rc;

/// For each lane, the last of its steps that is known to have happened.
#[derive(Clone)]
pub struct Clock {
    /// Lanes that never hear of each other are in different circles, and a clock covers only its own.
    circle: usize,
    /// Within the circle.
    lane: usize,
    /// Kept apart from `others`, which then changes only at a wait and is shared until then.
    now: u32,
    others: Option<Rc<Vec<u32>>>,
    lanes: usize,
}

/// One step of one lane.
#[derive(Clone, Copy)]
pub struct Moment {
    circle: usize,
    pub lane: usize,
    pub time: u32,
}

impl Moment {
    /// For the clocks of [`Clock::for_all`]. A lane's first step is at time 1.
    pub fn at(lane: usize, time: u32) -> Self {
        Self { circle: 0, lane, time }
    }
}

impl Clock {
    /// All in one circle.
    pub fn for_all(lanes: usize) -> Vec<Self> {
        (0..lanes).map(|lane| Self { circle: 0, lane, now: 1, others: None, lanes }).collect()
    }

    pub fn for_lanes(plan: &Plan) -> Vec<Self> {
        let mut above: Vec<usize> = (0..plan.lanes.len()).collect();
        let top = |above: &mut [usize], mut lane: usize| {
            while above[lane] != lane {
                above[lane] = above[above[lane]];
                lane = above[lane];
            }
            lane
        };
        let channels = plan.channels.iter().map(|channel| [channel.from, channel.to]);
        for ends in channels.chain(plan.links.iter().map(|link| [link.from, link.to])) {
            let [one, other] = ends.map(|lane| top(&mut above, lane));
            above[one] = other;
        }
        let mut sizes = vec![0; above.len()];
        let place = |lane| {
            let circle = top(&mut above, lane);
            sizes[circle] += 1;
            (circle, sizes[circle] - 1)
        };
        let places: Vec<_> = (0..plan.lanes.len()).map(place).collect();
        places
            .into_iter()
            .map(|(circle, lane)| Self { circle, lane, now: 1, others: None, lanes: sizes[circle] })
            .collect()
    }

    pub fn tick(&mut self) {
        self.now += 1;
    }

    pub fn moment(&self) -> Moment {
        Moment { circle: self.circle, lane: self.lane, time: self.now }
    }

    pub fn follows(&self, moment: Moment) -> bool {
        moment.circle == self.circle
            && (moment.lane == self.lane
                || self.others.as_ref().is_some_and(|others| others[moment.lane] >= moment.time))
    }

    /// 0 for a lane of the circle that it has not heard of.
    pub fn time_of(&self, lane: usize) -> u32 {
        if lane == self.lane { self.now } else { self.others.as_ref().map_or(0, |others| others[lane]) }
    }

    pub fn learn(&mut self, lane: usize, time: u32) {
        if time > self.time_of(lane) {
            Rc::make_mut(self.others.get_or_insert_with(|| Rc::new(vec![0; self.lanes])))[lane] = time;
        }
    }

    pub fn join(&mut self, sender: &Self) {
        let mine = Rc::make_mut(self.others.get_or_insert_with(|| Rc::new(vec![0; self.lanes])));
        if let Some(theirs) = &sender.others {
            mine.iter_mut().zip(theirs.iter()).for_each(|(mine, theirs)| *mine = (*mine).max(*theirs));
        }
        mine[sender.lane] = mine[sender.lane].max(sender.now);
    }
}
