//! Tasks that can't run, and devices that fail.

use tasklane::{
    ErrorKind, Runtime,
    devices::{self, Program},
};

use crate::{
    CORE, FIRST, builder,
    harness::{BRIEFLY, FOR_EVER, eventually, expect},
    lone, mock, raise, raise_by, raising,
    rig::{
        Rig, launch,
        mock::{Mock, Step},
        on_every_driver,
    },
    status,
};

const FAILED: devices::ErrorKind = devices::ErrorKind::Failed;

on_every_driver!(a_body_that_fails_or_panics_fails_its_task_and_loses_no_other_datum);

fn a_body_that_fails_or_panics_fails_its_task_and_loses_no_other_datum<D: Rig>() {
    let ((runtime, _), (source, log)) = (lone::<D>(), D::FAULTY);
    let (mut other, mut unwritten, mut spoilt) = (0_u64, 5_u64, 0_u64);
    let outcome = runtime.scope(|flow| {
        let (other, unwritten, spoilt) = (flow.data(&mut other), flow.data(&mut unwritten), flow.data(&mut spoilt));
        raise::<D>(flow, other);
        let task = flow.task((other.read(), unwritten.write())).name("faulty");
        task.on::<D>(|queue, _| queue.device().build(&Program::new(source))).submit();
        raise::<D>(flow, unwritten);
        flow.task(spoilt.update())
            .on::<D>(|queue, view| raise_by(queue, view, 1).map(|()| panic!("as planned")))
            .submit();
        raise::<D>(flow, other);
    });
    let error = expect(outcome, ErrorKind::Device, &["task \"faulty\"", "failed on worker 1", log]);
    assert_eq!(error.downcast_ref::<devices::Error>().unwrap().kind(), devices::ErrorKind::Build);
    assert_eq!((error.other_failures(), error.skipped(), other, unwritten), (1, 1, 2, 5));
}

#[test]
fn a_task_that_no_worker_can_run_fails_at_once() {
    let flow = Runtime::builder().workers(1).devices("none").build().unwrap().flow();
    let value = flow.own(0_u64);
    raising::<Mock, _>(flow.task(value.update())).cpu(|value| *value += 10).submit();
    assert_eq!(*flow.read(value).unwrap(), 10);
    raise::<Mock>(&flow, value);
    expect(flow.wait(), ErrorKind::Unrunnable, &["failure.rs", "only for mock", "give it a CPU body"]);

    let flow = mock().0.flow();
    flow.task(()).worker(FIRST).run(|()| ());
    expect(flow.wait(), ErrorKind::Unrunnable, &["tied to worker 1, which is a device"]);
    flow.task(()).worker(FIRST).cpu(|()| ()).submit();
    expect(flow.wait(), ErrorKind::Unrunnable, &["tied to worker 1, but has no body"]);
    flow.task(()).worker(CORE).on::<Mock>(|_, ()| Ok(())).submit();
    expect(flow.wait(), ErrorKind::Unrunnable, &["tied to worker 0, but has no body"]);
    flow.task(()).worker(crate::SECOND).cpu(|()| ()).submit();
    expect(flow.wait(), ErrorKind::InvalidArgument, &["there is no worker 2"]);
}

#[test]
fn a_late_failure_skips_the_tasks_that_were_queued_behind_it_and_spoils_only_its_own_output() {
    let ((runtime, device), mut values) = (mock(), [0_u64, 100]);
    device.driver().hold(Step::Kernel);
    device.driver().fail(Step::Kernel, 1, FAILED);
    let outcome = runtime.scope(|flow| {
        let ([spoilt, other], pause) = (values.each_mut().map(|value| flow.data(value)), runtime.pause());
        raise::<Mock>(flow, spoilt);
        let late = raising::<Mock, _>(flow.task(spoilt.update()).name("late")).submit();
        raise::<Mock>(flow, spoilt);
        let task = flow.task((other.update(), spoilt.read()));
        task.on::<Mock>(|queue, (other, spoilt)| launch(queue, "add", 1, &[&other, &1_u64, &spoilt])).submit();
        flow.task(()).after(late).run(|()| unreachable!());
        pause.resume();
        eventually(|| device.driver().done(Step::Launch) == 3);
        expect(flow.wait_timeout(10 * BRIEFLY), ErrorKind::TimedOut, &[]);
        device.driver().release(Step::Kernel);
    });
    let error = expect(outcome, ErrorKind::Device, &["task \"late\"", "Kernel failed as planned"]);
    assert_eq!((error.other_failures(), error.skipped(), values[1]), (0, 3, 100));
}

#[test]
fn a_task_that_one_device_declines_and_another_cannot_open_fails() {
    let mut cramped = Mock::new(0);
    cramped.room = 1024;
    let devices = [cramped, Mock::new(2)].map(devices::Device::new);
    let runtime = builder(&devices).build().unwrap();
    let (flow, pause) = (runtime.flow(), runtime.pause());
    flow.context().remove(crate::SECOND).unwrap();
    (0..3).for_each(|spared| devices[1].driver().fail(Step::Open, spared, FAILED));
    devices[0].driver().hold(Step::Kernel);
    let value = flow.own(0_u64);
    raise::<Mock>(&flow, value);
    flow.task((value.update(), flow.own_slice(vec![0_u64; 1000]).read())).on::<Mock>(|_, _| Ok(())).submit();
    pause.resume();
    eventually(|| devices[0].driver().done(Step::Allocate) > 1);
    flow.context().add(crate::SECOND).unwrap();
    devices[0].driver().release(Step::Kernel);
    expect(flow.wait_timeout(FOR_EVER), ErrorKind::Device, &["after the loss of worker 2"]);
}

#[test]
fn whichever_step_fails_every_datum_is_right_unless_a_task_on_it_was_reported() {
    for (step, spared) in [Step::Allocate, Step::Upload, Step::Download, Step::Launch, Step::Kernel]
        .into_iter()
        .flat_map(|step| (0..3).map(move |spared| (step, spared)))
    {
        let [device, _] = Mock::pair();
        let runtime = builder(std::slice::from_ref(&device)).device_memory(3 * 256).build().unwrap();
        let flow = runtime.flow();
        device.driver().fail(step, spared, FAILED);
        let data = [0_u64; 8].map(|value| flow.own(value));
        for (index, datum) in data.iter().enumerate().cycle().take(24) {
            raising::<Mock, _>(flow.task(datum.update()).name(index.to_string())).submit();
        }
        // A failure that only a prefetch met is no task's, and the step is tried again.
        let failed = flow.wait().err().map(|error| {
            assert!(error.kind() == ErrorKind::Device && error.other_failures() == 0, "{error:?}");
            error.task_name().unwrap().parse().unwrap()
        });
        assert!(failed.is_some() || matches!(step, Step::Allocate | Step::Upload), "{step:?}");
        assert!(device.driver().done(step) > spared);
        for (_, &datum) in data.iter().enumerate().filter(|&(index, _)| Some(index) != failed) {
            assert_eq!(*flow.read(datum).unwrap(), 3, "{step:?} after {spared}");
        }
    }
}

#[test]
fn a_datum_whose_way_home_fails_is_still_there_for_the_next_try() {
    let (runtime, device) = mock();
    let kept = runtime.keep(0_u64);
    runtime.scope(|flow| raise::<Mock>(flow, flow.borrow(&kept).unwrap())).unwrap();
    device.driver().fail(Step::Download, 0, FAILED);
    expect(kept.update(), ErrorKind::Device, &["needed a copy of 8 bytes from worker 1"]);
    assert_eq!(*kept.read().unwrap(), 1);
}

#[test]
fn a_timed_read_gives_up_on_a_slow_copy() {
    let (runtime, device) = mock();
    let flow = runtime.flow();
    let value = flow.own(0_u64);
    raise::<Mock>(&flow, value);
    flow.wait().unwrap();
    device.driver().hold(Step::Download);
    expect(flow.read_timeout(value, BRIEFLY), ErrorKind::TimedOut, &["on its way from a device"]);
    device.driver().release(Step::Download);
    assert_eq!(*flow.update(value).unwrap(), 1);
}

#[test]
fn after_a_device_is_lost_the_cpu_goes_on_and_what_was_only_there_is_reported() {
    let ((runtime, device), mut values) = (mock(), [0_u64; 2]);
    let outcome = runtime.scope(|flow| {
        let [stranded, safe] = values.each_mut().map(|value| flow.data(value));
        raise::<Mock>(flow, stranded);
        flow.wait().unwrap();
        device.driver().fail(Step::Kernel, 0, devices::ErrorKind::Lost);
        flow.task(safe.read()).on::<Mock>(|queue, _| launch(queue, "sleep", 1, &[&0_u64])).submit();
        expect(flow.wait(), ErrorKind::Device, &["Kernel failed"]);
        (0..9).for_each(|_| _ = raising::<Mock, _>(flow.task(safe.update())).cpu(|safe| *safe += 1).submit());
        flow.task(()).on::<Mock>(|_, ()| Ok(())).submit();
        expect(flow.wait(), ErrorKind::Device, &["after the loss of worker 1"]);
    });
    expect(outcome, ErrorKind::Device, &["the datum from", "failure.rs", "is out of date"]);
    assert!(values == [0, 9] && status(&runtime).lost.is_some());
}

#[test]
fn a_device_that_cannot_be_opened_leaves_its_tasks_to_the_cpu() {
    let ((runtime, device), mut value) = (mock(), 0_u64);
    (0..3).for_each(|spared| device.driver().fail(Step::Open, spared, FAILED));
    let outcome = runtime.scope(|flow| {
        let value = flow.data(&mut value);
        (0..9).for_each(|_| _ = raising::<Mock, _>(flow.task(value.update())).cpu(|value| *value += 1).submit());
    });
    assert!(outcome.is_ok() && value == 9 && status(&runtime).lost.is_some());
}

#[test]
fn a_body_that_would_wait_for_its_own_device_gets_an_error() {
    let (runtime, _) = mock();
    let nested = || runtime.scope(|flow| flow.task(()).on::<Mock>(|_, ()| Ok(())).submit());
    let outcome = runtime.scope(|flow| {
        flow.task(())
            .on::<Mock>(|_, ()| {
                assert_eq!(tasklane::current_worker(), Some(FIRST));
                expect(nested(), ErrorKind::Unrunnable, &["inside a device's body"]);
                let deeper = runtime.scope(|flow| flow.task(()).try_run(|()| Ok(nested().map(drop)?)));
                expect(deeper, ErrorKind::Failed, &["inside a device's body"]);
                Ok(())
            })
            .submit()
    });
    outcome.unwrap();
}
