//! Devices in contexts.

use tasklane::{
    Deletion, ErrorKind, Runtime, current_worker,
    hypervisor::{Hypervisor, Idle, Limits},
};

use crate::{
    CORE, FIRST, SECOND, builder,
    harness::{BRIEFLY, FOR_EVER, eventually, expect},
    mock, raise, raising,
    rig::{
        Rig,
        mock::{Mock, Step},
    },
};

#[test]
fn a_contexts_tasks_run_on_its_own_devices_and_it_needs_no_core() {
    let (runtime, mut value) = (builder(&Mock::pair()).build().unwrap(), 0_u64);
    assert_eq!((runtime.workers(), runtime.default_context().workers().unwrap()), (1, vec![CORE, FIRST, SECOND]));
    let context = runtime.context("second").workers([SECOND]).build().unwrap();
    let outcome = context.try_scope(|flow| {
        let value = flow.data(&mut value);
        (0..30).for_each(|_| _ = raising::<Mock, _>(flow.task(value.commute())).cpu(|_| unreachable!()).submit());
        flow.release(value)
    });
    assert_eq!((outcome.ok(), value, context.finished_by(SECOND).unwrap()), (Some(()), 30, 30));
    expect(context.lend(|_| ()), ErrorKind::InvalidArgument, &["no workers to lend"]);

    let flow = context.flow().unwrap();
    flow.task(()).run(|()| ());
    expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &["has only devices"]);
    expect(context.delete(Deletion::Drain, &runtime.default_context()), ErrorKind::Deadlock, &["no workers"]);
    context.add(CORE).unwrap();
    flow.wait().unwrap();
}

#[test]
fn tasks_wait_for_a_device_to_join_even_past_the_bound() {
    let runtime = builder(&Mock::pair()).window(4).build().unwrap();
    let context = runtime.context("cores").workers([CORE]).build().unwrap();
    let flow = context.flow().unwrap();
    let value = flow.own(0_u64);
    (0..20).for_each(|_| raise::<Mock>(&flow, value));
    expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &["\"cores\"", "none of the context's workers has a body"]);
    context.add(FIRST).unwrap();
    assert_eq!(*flow.read(value).unwrap(), 20);
}

#[test]
fn a_device_that_leaves_hands_back_its_queue() {
    let ((runtime, device), mut values) = (mock(), [0_u64; 30]);
    let context = runtime.default_context();
    device.driver().hold(Step::Kernel);
    context.remove(CORE).unwrap();
    let outcome = runtime.scope(|flow| {
        for value in &mut values {
            raising::<Mock, _>(flow.task(flow.data(value).update())).cpu(|value| *value += 1).submit();
        }
        eventually(|| device.driver().done(Step::Launch) == 4);
        assert!(context.remove(FIRST).unwrap() && context.add(CORE).unwrap());
        eventually(|| context.finished_by(CORE).unwrap() == 26);
        device.driver().release(Step::Kernel);
    });
    assert_eq!((outcome.ok(), values), (Some(()), [1; 30]));
}

#[test]
fn deleting_or_cancelling_frees_the_tasks_that_no_member_can_run() {
    let (runtime, _) = mock();
    for deletion in [Some(Deletion::Drain), Some(Deletion::Cancel), None] {
        let context = runtime.context("cores").workers([CORE]).build().unwrap();
        let flow = context.flow().unwrap();
        raise::<Mock>(&flow, flow.own(0_u64));
        deletion.map_or_else(|| flow.cancel(), |how| context.delete(how, &runtime.default_context()).unwrap());
        expect(flow.wait_timeout(FOR_EVER), ErrorKind::Cancelled, &[]);
    }

    let (context, heir) =
        (runtime.context("device").workers([FIRST]).build().unwrap(), runtime.context("heir").build().unwrap());
    let flow = context.flow().unwrap();
    let value = flow.own(0_u64);
    (0..50).for_each(|_| raise::<Mock>(&flow, value));
    context.delete(Deletion::Drain, &heir).unwrap();
    assert_eq!((*flow.read(value).unwrap(), heir.workers().unwrap()), (50, vec![FIRST]));
}

#[test]
fn the_hypervisor_moves_a_device_only_to_tasks_that_it_can_run() {
    let (runtime, _) = mock();
    let (owner, needy) = (runtime.default_context(), runtime.context("needy").build().unwrap());
    let hypervisor =
        Hypervisor::builder(Idle::default()).manage(&owner, Limits::default()).manage(&needy, Limits::default());
    let (hypervisor, flow) = (hypervisor.start().unwrap(), needy.flow().unwrap());
    raise::<Mock>(&flow, flow.own(0_u64));
    flow.wait().unwrap();
    assert_eq!(needy.workers().unwrap(), [FIRST]);
    flow.task(()).run(|()| assert_eq!(current_worker(), Some(CORE)));
    flow.wait().unwrap();
    assert!(hypervisor.log().iter().map(|entry| entry.worker).eq([FIRST, CORE]));
    hypervisor.stop().unwrap();
    assert_eq!(owner.workers().unwrap(), [CORE, FIRST]);
}

#[test]
fn resizing_at_random_loses_no_task() {
    let (runtime, mut values) = (builder(&Mock::pair()).window(32).build().unwrap(), [0_u64; 8]);
    let (context, mut rng) = (runtime.default_context(), fastrand::Rng::with_seed(1));
    std::thread::scope(|threads| {
        let program = threads.spawn(|| {
            runtime.scope(|flow| {
                for (step, value) in
                    values.each_mut().map(|value| flow.data(value)).iter().cycle().take(4000).enumerate()
                {
                    let bodies =
                        raising::<Mock, _>(flow.task(if step % 5 == 0 { value.commute() } else { value.update() }));
                    if step % 3 == 0 { bodies } else { bodies.cpu(|value| *value += 1) }.submit();
                }
            })
        });
        while !program.is_finished() {
            let worker = *rng.choice(&[CORE, FIRST, SECOND]).unwrap();
            _ = context.remove(worker).unwrap() || context.add(worker).unwrap();
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        program.join().unwrap().unwrap();
    });
    assert_eq!(values, [500; 8]);
}

#[test]
fn a_device_that_is_listed_must_be_there() {
    let build = |list| Runtime::builder().devices(list).build();
    assert!(build("none").unwrap().devices().is_empty());
    expect(build("gpu"), ErrorKind::InvalidSetting, &["devices is \"gpu\"; give all, none"]);
    let missing =
        if cfg!(feature = "opencl") { "there is no opencl:99" } else { "without tasklane's `opencl` feature" };
    expect(build("opencl:99"), ErrorKind::InvalidSetting, &[missing]);
    #[cfg(feature = "opencl")]
    assert_eq!([build("opencl:1,opencl:1"), build("opencl:0,opencl:1")].map(|it| it.unwrap().devices().len()), [1, 2]);
    expect(
        builder(&vec![Mock::pair()[0].clone(); 65]).build(),
        ErrorKind::InvalidSetting,
        &["65 devices are too many"],
    );
}
