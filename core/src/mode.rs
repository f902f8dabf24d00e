use core::fmt;

/// What a task does with a datum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AccessMode {
    /// Reads it, alongside other readers.
    Read,
    /// Replaces it, without relying on what it held.
    Write,
    /// Reads and changes it.
    Update,
    /// Reads and changes it alone, in any order with the `Commute` accesses next to this one.
    Commute,
    /// Adds to a private accumulator, which is merged into it later.
    Reduce,
    /// Uses a private buffer of its shape, and leaves the datum itself alone.
    Scratch,
}

impl AccessMode {
    /// Whether the datum may differ afterwards.
    pub const fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::Scratch)
    }

    /// Whether two such accesses to the same memory exclude each other.
    pub const fn conflicts_with(self, other: Self) -> bool {
        !matches!(self, Self::Scratch) && !matches!(other, Self::Scratch) && (self.writes() || other.writes())
    }
}

impl fmt::Display for AccessMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Update => "update",
            Self::Commute => "commute",
            Self::Reduce => "reduce",
            Self::Scratch => "scratch",
        })
    }
}
