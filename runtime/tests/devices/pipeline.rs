//! What a device has under way at once.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tasklane::{ErrorKind, Observer, TaskInfo, WorkerId};

use crate::{
    copies,
    harness::{BRIEFLY, Tally, eventually, expect},
    mock, raise, raising,
    rig::mock::{Mock, Step},
};

#[test]
fn while_a_kernel_runs_the_next_are_launched_and_later_inputs_arrive() {
    let (runtime, device) = mock();
    let flow = runtime.flow();
    device.driver().hold(Step::Kernel);
    (0..20).for_each(|_| raise::<Mock>(&flow, flow.own(0_u64)));
    eventually(|| device.driver().done(Step::Launch) >= 4 && copies(&runtime) == (20, 0));
    expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &["20 tasks unfinished"]);
    device.driver().release(Step::Kernel);
    flow.wait().unwrap();
}

#[test]
fn a_chain_is_launched_without_waiting_and_observers_hear_of_each_task_once() {
    #[derive(Default)]
    struct Counts([AtomicUsize; 3]);
    impl Observer for Counts {
        fn pushed(&self, _task: &TaskInfo) {
            self.0[0].fetch_add(1, Relaxed);
        }

        fn popped(&self, _worker: WorkerId, _task: &TaskInfo) {
            self.0[1].fetch_add(1, Relaxed);
        }

        fn finished(&self, _worker: WorkerId, _task: &TaskInfo) {
            self.0[2].fetch_add(1, Relaxed);
        }
    }

    let ((runtime, device), counts) = (mock(), Arc::<Counts>::default());
    let (_observation, flow) = (runtime.default_context().observe(counts.clone()).unwrap(), runtime.flow());
    let (value, pause) = (flow.own(0_u64), runtime.pause());
    device.driver().hold(Step::Kernel);
    (0..50).for_each(|_| raise::<Mock>(&flow, value));
    expect(flow.wait(), ErrorKind::Deadlock, &["paused"]);
    assert_eq!(device.driver().done(Step::Launch), 0);
    pause.resume();
    eventually(|| device.driver().done(Step::Launch) == 4);
    assert_eq!(counts.0[2].load(Relaxed), 0);
    device.driver().release(Step::Kernel);
    flow.wait().unwrap();
    assert_eq!((*flow.read(value).unwrap(), counts.0.each_ref().map(|count| count.load(Relaxed))), (50, [50; 3]));
}

#[test]
fn a_cpu_tasks_input_sets_off_home_while_the_cores_are_busy() {
    let ((runtime, _), gate) = (mock(), Tally::default());
    let outcome = runtime.scope(|flow| {
        let value = flow.own(0_u64);
        flow.task(()).run(|()| gate.meet(2));
        gate.reach(1);
        raise::<Mock>(flow, value);
        flow.task(value.read()).run(|value| assert_eq!(*value, 1));
        eventually(|| copies(&runtime) == (1, 1));
        gate.add();
    });
    outcome.unwrap();
}

#[test]
fn cancelling_lets_launched_tasks_end_and_drops_the_rest() {
    let ((runtime, device), mut values) = (mock(), [0_u64; 10]);
    device.driver().hold(Step::Kernel);
    let outcome = runtime.scope(|flow| {
        values.iter_mut().for_each(|value| raise::<Mock>(flow, flow.data(value)));
        eventually(|| device.driver().done(Step::Launch) == 4);
        flow.cancel();
        device.driver().release(Step::Kernel);
    });
    assert_eq!((expect(outcome, ErrorKind::Cancelled, &[]).skipped(), values.iter().sum()), (6, 4_u64));
}

#[test]
fn a_device_takes_higher_priorities_first() {
    let ((runtime, _), order) = (mock(), std::sync::Mutex::new(Vec::new()));
    let outcome = runtime.scope(|flow| {
        let (_pause, order) = (runtime.pause(), &order);
        for priority in [0, 2, -1, 1] {
            let note = move || order.lock().unwrap().push(priority);
            flow.task(()).priority(priority).on::<Mock>(move |_, ()| Ok::<_, _>(()).map(|()| note())).submit();
        }
    });
    assert_eq!((outcome.ok(), order.into_inner().unwrap()), (Some(()), vec![2, 1, 0, -1]));
}

#[test]
fn a_long_chain_stays_within_a_small_window() {
    let [device, _] = <Mock as crate::rig::Rig>::pair();
    let flow = crate::builder(&[device]).window(2).build().unwrap().flow();
    let value = flow.own(0_u64);
    for step in 1..=300 {
        raising::<Mock, _>(flow.task(value.update())).submit();
        let counters = flow.context().counters().unwrap();
        assert!(step - counters.finished <= 2, "{counters:?}");
    }
    assert_eq!(*flow.read(value).unwrap(), 300);
}
