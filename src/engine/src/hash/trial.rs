//! Turning a filter off while it rejects too few rows to pay for itself.

/// Rows tested before it is judged.
const TRIAL_ROWS: usize = 4096;
/// Rows that pass untested before it is tried again: data can be clustered.
const REST_ROWS: usize = 64 * TRIAL_ROWS;

pub struct Trial {
    /// It must reject one row in this many.
    share: usize,
    tested: usize,
    rejected: usize,
    resting: usize,
}

impl Trial {
    pub fn new(share: usize) -> Self {
        Self { share, tested: 0, rejected: 0, resting: 0 }
    }

    /// Whether these rows should be tested.
    pub fn wants(&mut self, rows: usize) -> bool {
        let resting = self.resting;
        self.resting = resting.saturating_sub(rows);
        resting == 0
    }

    /// Notes an outcome, and returns true if the test is dropped for it.
    pub fn fails(&mut self, tested: usize, rejected: usize) -> bool {
        (self.tested, self.rejected) = (self.tested + tested, self.rejected + rejected);
        if self.tested >= TRIAL_ROWS {
            let resting = if self.rejected * self.share < self.tested { REST_ROWS } else { 0 };
            *self = Self { resting, ..Self::new(self.share) };
        }
        self.resting > 0
    }
}
