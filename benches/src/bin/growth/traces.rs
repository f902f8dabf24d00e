//! Recording the programs of the other areas, and writing their traces.

use crate::{Dimension, commutes, data, events, flows, parts, setup::run_traced, tasks};

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "traces/chain", items: 2_000, run: |n| run_traced(n, tasks::chain) },
    Dimension { name: "traces/readers", items: 2_000, run: |n| run_traced(n, tasks::readers) },
    Dimension { name: "traces/accesses", items: 2_000, run: |n| run_traced(n, tasks::accesses) },
    Dimension { name: "traces/after_all", items: 2_000, run: |n| run_traced(n, tasks::after_all) },
    Dimension { name: "traces/names", items: 2_000, run: |n| run_traced(n, tasks::names) },
    Dimension { name: "traces/events", items: 2_000, run: |n| run_traced(n, events::one_for_each_task) },
    Dimension { name: "traces/two_of_three", items: 2_000, run: |n| run_traced(n, commutes::two_of_three) },
    Dimension { name: "traces/one_with_all", items: 2_000, run: |n| run_traced(n, commutes::one_with_all) },
    Dimension { name: "traces/temporaries", items: 2_000, run: |n| run_traced(n, data::temporaries) },
    Dimension { name: "traces/guards_after_readers", items: 2_000, run: |n| run_traced(n, data::guards_after_readers) },
    Dimension { name: "traces/waits", items: 2_000, run: |n| run_traced(n, data::waits) },
    Dimension { name: "traces/halos_1d", items: 1_000, run: |n| run_traced(n, parts::halos_1d) },
    Dimension { name: "traces/halos_2d", items: 1_000, run: |n| run_traced(n, parts::halos_2d) },
    Dimension { name: "traces/peeling", items: 1_000, run: |n| run_traced(n, parts::peeling) },
    Dimension { name: "traces/alternating", items: 1_000, run: |n| run_traced(n, parts::alternating) },
    Dimension { name: "traces/sliding", items: 1_000, run: |n| run_traced(n, parts::sliding) },
    Dimension { name: "traces/shrinking", items: 1_000, run: |n| run_traced(n, parts::shrinking) },
    Dimension { name: "traces/random_ranges", items: 1_000, run: |n| run_traced(n, parts::random_ranges) },
    Dimension { name: "traces/many_splits", items: 1_000, run: |n| run_traced(n, parts::many_splits) },
    Dimension { name: "traces/guards", items: 1_000, run: |n| run_traced(n, parts::guards) },
    Dimension { name: "traces/flows_in_turn", items: 500, run: |n| run_traced(n, flows::in_turn) },
    Dimension { name: "traces/flows_open_at_once", items: 500, run: |n| run_traced(n, flows::open_at_once) },
    Dimension { name: "traces/flows_nested", items: 500, run: |n| run_traced(n, flows::nested) },
];
