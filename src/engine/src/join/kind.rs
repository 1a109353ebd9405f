//! What each kind of join returns.

use serde::{Deserialize, Serialize};

/// The build side is hashed. The probe side streams past it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    Build,
    Probe,
}

impl Side {
    pub fn other(self) -> Side {
        match self {
            Side::Build => Side::Probe,
            Side::Probe => Side::Build,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Probe rows that have a match.
    Semi,
    /// As `Semi`, each beside one of its matches.
    SemiPaired,
    /// Probe rows that have no match.
    Anti,
    /// Every probe row, and whether it has a match.
    Mark,
    /// Build rows that have a match.
    ReverseSemi,
    /// As `ReverseSemi`, each beside one of its matches.
    ReverseSemiPaired,
    /// Build rows that have no match.
    ReverseAnti,
    /// Every build row, and whether it has a match.
    ReverseMark,
    Inner,
    /// Pairs, and probe rows that have no match.
    ProbeOuter,
    /// Pairs, and build rows that have no match.
    BuildOuter,
    Full,
    Intersect,
    IntersectAll,
    Except,
    ExceptAll,
}

/// The rows of one side that come out on their own, with no partner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    None,
    Matched,
    Unmatched,
    All,
}

impl Keep {
    pub fn wants(self, matched: bool) -> bool {
        match self {
            Keep::None => false,
            Keep::Matched => matched,
            Keep::Unmatched => !matched,
            Keep::All => true,
        }
    }
}

impl Kind {
    /// This also settles a row that cannot match, because its key is NULL or a
    /// filter rules it out: it is returned if unmatched rows are wanted, and dropped if not.
    pub fn keeps(self, side: Side) -> Keep {
        use Kind::*;
        match (self, side) {
            (Semi, Side::Probe) | (ReverseSemi | Intersect | IntersectAll, Side::Build) => Keep::Matched,
            (Anti | ProbeOuter | Full, Side::Probe)
            | (ReverseAnti | BuildOuter | Full | Except | ExceptAll, Side::Build) => Keep::Unmatched,
            (Mark, Side::Probe) | (ReverseMark, Side::Build) => Keep::All,
            _ => Keep::None,
        }
    }

    pub fn returns_pairs(self) -> bool {
        use Kind::*;
        matches!(self, SemiPaired | ReverseSemiPaired | Inner | ProbeOuter | BuildOuter | Full)
    }

    /// The side whose rows are returned with a mark.
    pub fn marked_side(self) -> Option<Side> {
        [Side::Build, Side::Probe].into_iter().find(|&side| self.keeps(side) == Keep::All)
    }

    pub fn is_set_operation(self) -> bool {
        matches!(self, Kind::Intersect | Kind::IntersectAll | Kind::Except | Kind::ExceptAll)
    }

    /// A set operation with ALL.
    pub(crate) fn counts(self) -> bool {
        matches!(self, Kind::IntersectAll | Kind::ExceptAll)
    }

    /// One match settles a probe row, so copies of a build row add nothing.
    pub fn settles_probe_row_once(self) -> bool {
        matches!(self, Kind::Semi | Kind::SemiPaired | Kind::Anti | Kind::Mark)
    }

    /// One match settles a build row.
    pub fn settles_build_row_once(self) -> bool {
        matches!(self, Kind::ReverseSemi | Kind::ReverseSemiPaired | Kind::ReverseAnti | Kind::ReverseMark)
    }

    /// Probing writes to the build rows.
    pub(crate) fn marks_build_rows(self) -> bool {
        self.keeps(Side::Build) != Keep::None || self.settles_build_row_once()
    }

    pub fn emits_while_probing(self) -> bool {
        self.returns_pairs() || self.keeps(Side::Probe) != Keep::None
    }

    /// The kind that gives the same rows with the sides exchanged.
    pub fn mirrored(self) -> Option<Kind> {
        use Kind::*;
        Some(match self {
            Semi => ReverseSemi,
            ReverseSemi => Semi,
            SemiPaired => ReverseSemiPaired,
            ReverseSemiPaired => SemiPaired,
            Anti => ReverseAnti,
            ReverseAnti => Anti,
            ProbeOuter => BuildOuter,
            BuildOuter => ProbeOuter,
            Mark => ReverseMark,
            ReverseMark => Mark,
            Inner | Full => self,
            Intersect | IntersectAll | Except | ExceptAll => return None,
        })
    }
}
