//! Where the earliest-finish policy puts tasks. The times are given to it in a models file, and a pause keeps the tasks
//! from changing them, unless learning is the point.

use std::{
    fs,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use tasklane::{Flow, Runtime, current_worker, devices::Queue};

use crate::{
    CORE, FIRST, builder, copies,
    harness::{FOR_EVER, Tally, eventually},
    mock,
    models::scratch_file,
    raise, raising,
    rig::{
        Rig, launch,
        mock::{Mock, Step},
    },
};

/// A runtime that believes that a kind "work" takes these seconds on the CPU and on the device, and a copy those.
fn believing(name: &str, [cpu, device, copy]: [f64; 3]) -> Runtime {
    let model = |kind, measure, worker, seconds| {
        let points = format!(r#"[{{"size": 8, "seconds": {seconds}}}]"#);
        format!(
            r#"{{"kind": "{kind}", "measure": "{measure}", "worker": "{worker}", "samples": 9, "points": {points}}}"#
        )
    };
    let links = ["in", "out"].map(|link| model(link, "bytes-copied", "mock: mock 0", copy)).join(",");
    let tasks = [model("work", "bytes", "cpu", cpu), model("work", "bytes", "mock: mock 0", device)].join(",");
    let file = scratch_file(name);
    fs::write(&file, format!(r#"{{"format": "tasklane-models", "version": 1, "models": [{tasks},{links}]}}"#)).unwrap();
    builder(&Mock::pair()[..1]).models(file).build().unwrap()
}

/// Submits a task, and returns whether it was placed on the device, which the prefetch of its input shows.
fn goes_to_device(flow: &Flow<'static, 'static>, priority: i32) -> bool {
    let used = || crate::status(flow.runtime()).memory_used;
    let before = used();
    flow.task(flow.own(0_u64).read()).name("work").priority(priority).cpu(|_| ()).on::<Mock>(|_, _| Ok(())).submit();
    used() > before
}

#[test]
fn queued_work_counts_unless_it_has_a_lower_priority() {
    let runtime = believing("queued", [3500.0, 1000.0, 1.0]);
    let (flow, _pause) = (runtime.flow(), runtime.pause());
    let places = [0, 0, 0, 0, 0, 0, 0, 1, 0].map(|priority| goes_to_device(&flow, priority));
    assert_eq!(places, [true, true, true, false, true, true, true, true, false]);
}

#[test]
fn copies_count_in_both_directions() {
    for (name, times, is_there) in
        [("inward", [2000.0, 1000.0, 9000.0], false), ("outward", [1000.0, 2000.0, 1e9], true)]
    {
        let flow = believing(name, times).flow();
        let value = flow.own(0_u64);
        if is_there {
            raise::<Mock>(&flow, value);
        }
        flow.task(value.update()).name("work").cpu(|_| ()).on::<Mock>(|_, _| Ok(())).submit();
        flow.wait().unwrap();
        assert_eq!(flow.context().finished_by(CORE).unwrap(), u64::from(!is_there), "{name}");
    }
}

#[test]
fn an_idle_device_takes_what_cores_that_are_stuck_were_given() {
    let (runtime, gate) = (believing("stuck", [1e-6, 1e-3, 1e-6]), Tally::default());
    let outcome = runtime.scope(|flow| {
        flow.task(()).run(|()| gate.meet(2));
        gate.reach(1);
        let task = flow.task(flow.own(0_u64).read()).name("work").cpu(|_| unreachable!());
        task.on::<Mock>(|_, _| Ok::<_, _>(()).map(|()| gate.add())).submit();
        gate.reach(2);
    });
    outcome.unwrap();
}

/// Runs tasks one at a time that sleep for these microseconds, and returns how many the device got.
fn run_sleepers(
    runtime: &Runtime,
    name: &'static str,
    tasks: u64,
    cpu: u64,
    device: impl Fn(u64) -> u64 + Sync,
) -> u64 {
    let calls = AtomicU64::new(0);
    let outcome = runtime.try_scope(|flow| {
        (0..tasks).try_for_each(|_| {
            let task = flow.task(()).name(name).cpu(move |()| thread::sleep(Duration::from_micros(cpu)));
            task.on::<Mock>(|queue, ()| launch(queue, "sleep", 1, &[&device(calls.fetch_add(1, Relaxed))])).submit();
            flow.wait()
        })
    });
    outcome.unwrap();
    calls.into_inner()
}

#[test]
fn each_kind_finds_its_place_from_empty_models_although_the_first_call_is_slow() {
    let (runtime, _) = mock();
    assert!(run_sleepers(&runtime, "for the cpu", 40, 0, |_| 100_000) <= 4);
    assert!(run_sleepers(&runtime, "for the device", 40, 100_000, |call| if call == 0 { 400_000 } else { 0 }) >= 36);
    let predict = |worker| runtime.predict("for the cpu", worker, 0).unwrap();
    assert!(predict(FIRST) >= Duration::from_millis(100) && predict(CORE) < predict(FIRST));
    assert_eq!(runtime.predict("unknown", CORE, 0), None);
}

#[test]
fn a_device_that_was_thought_slow_is_tried_again_in_the_end() {
    let runtime = believing("retried", [1e-3, 4e-3, 1e-6]);
    let flow = runtime.flow();
    let value = flow.own(0_u64);
    let slow = |_: &u64| thread::sleep(Duration::from_millis(1));
    eventually(|| {
        flow.task(value.read()).name("work").cpu(slow).on::<Mock>(|_, _| Ok(())).submit();
        flow.wait().is_ok() && copies(&runtime).0 == 1
    });
}

#[test]
fn unseen_sizes_are_predicted_from_flops_or_else_bytes() {
    let (runtime, device) = mock();
    let outcome = runtime.scope(|flow| {
        for len in [1000, 1000, 1000] {
            let (values, sleep) = (flow.own_slice(vec![0_u8; len]), 2000_u64);
            for task in [flow.task(values.read()).name("by flops").flops(50), flow.task(values.read()).name("by bytes")]
            {
                task.on::<Mock>(move |queue, _| launch(queue, "sleep", 1, &[&sleep])).submit();
            }
        }
    });
    assert!(outcome.is_ok() && device.driver().done(Step::Kernel) == 6);
    for (kind, size) in [("by flops", 50), ("by bytes", 1000)] {
        let [seen, unseen] = [size, 10 * size].map(|size| runtime.predict(kind, FIRST, size).unwrap().as_secs_f64());
        assert!(seen >= 2e-3 && (unseen / seen - 10.0).abs() < 1e-3, "{kind}: {seen} and {unseen}");
    }
}

#[test]
fn a_policy_of_the_users_own_gets_the_tasks_for_the_cores() {
    use tasklane::policy::{Policy, ReadyTask, Set};
    struct Stack(Vec<ReadyTask>);
    impl Policy for Stack {
        type Workers = Set;

        fn push(&mut self, task: ReadyTask, _workers: &Set) {
            self.0.push(task);
        }

        fn pop(&mut self, _worker: tasklane::WorkerId, workers: &Set) -> Option<ReadyTask> {
            self.0.pop().filter(|_| workers.iter().eq([CORE]))
        }
    }

    let (runtime, _) = mock();
    let context = runtime.context("own").all_workers().policy(Stack(Vec::new())).build().unwrap();
    let outcome = context.scope(|flow| {
        let value = flow.own(0_u64);
        raise::<Mock>(flow, value);
        flow.task(value.read()).cpu(|value| assert_eq!((*value, current_worker()), (1, Some(CORE)))).submit();
    });
    outcome.unwrap();
}

#[test]
fn under_every_policy_a_device_takes_what_lent_cores_cannot() {
    for policy in ["earliest-finish", "work-stealing", "central", "priority", "shuffle"] {
        let runtime = builder(&Mock::pair()[..1]).policy(policy.parse().unwrap()).build().unwrap();
        let flow = runtime.flow();
        let value = flow.own(0_u64);
        let outcome = runtime.default_context().lend(|_| {
            (0..6).for_each(|_| _ = raising::<Mock, _>(flow.task(value.update())).cpu(|_| unreachable!()).submit());
            flow.wait_timeout(FOR_EVER)
        });
        assert!(matches!(outcome, Ok(Ok(()))), "{policy}: {outcome:?}");
    }
}

#[test]
fn a_body_that_waits_for_its_own_commands_is_measured_too() {
    let (runtime, _) = mock();
    let body = |queue: &Queue<Mock>, ()| queue.copies(|_| launch(queue, "sleep", 1, &[&3000_u64]));
    runtime.scope(|flow| flow.task(()).name("waits").on::<Mock>(body).submit()).unwrap();
    assert!(runtime.predict("waits", FIRST, 0).unwrap() >= Duration::from_millis(3));
}
