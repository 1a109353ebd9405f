//! The Gregorian calendar, on days since 1 January 2000.

pub const MICROSECONDS_A_DAY: i64 = 86_400_000_000;
/// The finite dates and timestamps: from 24 November 4714 BC to the end of 5874897 and of 294276.
pub const DATES: [i64; 2] = [-2_451_545, 2_145_031_948];
pub const TIMESTAMPS: [i64; 2] = [DATES[0] * MICROSECONDS_A_DAY, 106_751_983 * MICROSECONDS_A_DAY - 1];

const DAYS_IN_400_YEARS: i64 = 146_097;
/// Counted from a year that starts in March, the leap day is the last.
const FIRST_OF_MARCH: i64 = 60;

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Year,
    Quarter,
    Month,
    Day,
    /// The first day of the period of so many months.
    Start(i64),
    Monday,
}

impl Part {
    /// For `extract`.
    pub fn field(name: &[u8]) -> Option<Self> {
        let fields = [("year", Part::Year), ("quarter", Part::Quarter), ("month", Part::Month), ("day", Part::Day)];
        fields.into_iter().find(|(known, _)| known.as_bytes() == name).map(|(_, part)| part)
    }

    /// For `date_trunc`.
    pub fn start_of(name: &[u8]) -> Option<Self> {
        match Self::field(name) {
            Some(Part::Year) => Some(Part::Start(12)),
            Some(Part::Quarter) => Some(Part::Start(3)),
            Some(Part::Month) => Some(Part::Start(1)),
            _ => (name == b"week").then_some(Part::Monday),
        }
    }

    #[inline]
    pub fn of(self, days: i64) -> i64 {
        let (year, month, day) = civil(days);
        match self {
            // There is no year zero.
            Part::Year => year - i64::from(year <= 0),
            Part::Quarter => (month + 2) / 3,
            Part::Month => month,
            Part::Day => day,
            Part::Start(months) => first_day(year, month - (month - 1) % months),
            // The first day was a Saturday.
            Part::Monday => days - (days + 5).rem_euclid(7),
        }
    }
}

fn days_before_year(year_of_era: i64) -> i64 {
    365 * year_of_era + year_of_era / 4 - year_of_era / 100 + year_of_era / 400
}

/// From March on, every five months have 153 days.
fn days_before_month(months_after_march: i64) -> i64 {
    (153 * months_after_march + 2) / 5
}

#[inline]
fn civil(days: i64) -> (i64, i64, i64) {
    let since_march = days - FIRST_OF_MARCH;
    let (era, day) = (since_march.div_euclid(DAYS_IN_400_YEARS), since_march.rem_euclid(DAYS_IN_400_YEARS));
    let guess = day / 365;
    let year = guess - i64::from(days_before_year(guess) > day);
    let day = day - days_before_year(year);
    let month = (5 * day + 2) / 153;
    (2000 + 400 * era + year + i64::from(month >= 10), (month + 2) % 12 + 1, day - days_before_month(month) + 1)
}

fn first_day(year: i64, month: i64) -> i64 {
    let years = year - 2000 - i64::from(month <= 2);
    let before_year = years.div_euclid(400) * DAYS_IN_400_YEARS + days_before_year(years.rem_euclid(400));
    FIRST_OF_MARCH + before_year + days_before_month((month + 9) % 12)
}
