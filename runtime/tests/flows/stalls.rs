use std::sync::mpsc;

use tasklane::{ErrorKind, Event, Split};

use crate::harness::{BRIEFLY, Tally, eventually, expect, runtime};

#[test]
fn a_time_out_lists_what_runs_and_what_each_blocked_task_waits_for() {
    let (runtime, started, (release, released)) = (runtime(1), Tally::default(), mpsc::channel::<()>());
    let (empty, started, (event, trigger)) = (runtime.context("empty").build().unwrap(), &started, Event::new());
    let outcome = runtime.try_scope(|flow| {
        let (grid, gone, input) = (flow.own_slice(vec![0; 4]), flow.own(0), flow.own(0));
        flow.name(input, "input")?;
        flow.name(grid, "grid")?;
        let half = flow.chunks(grid, Split::Parts(2))?[1];
        let slow = flow
            .task((half.write(), gone.write(), input.read()))
            .name("slow")
            .run(move |_| _ = (started.add(), released.recv()));
        started.reach(1);
        flow.task(grid.read()).name("reader").run(|_| ());
        flow.task(input.update()).name("rewriter").run(|_| ());
        flow.task(gone.read()).name("orphan").run(|_| ());
        flow.release(gone)?;
        flow.name(flow.own(0), "newcomer")?;
        flow.task(()).name("follower").after(slow).run(|()| ());
        flow.task(()).name("gated").after_event(&event).run(|()| ());
        flow.task(()).name("homeless").context(&empty).run(|()| ());
        (0..20).for_each(|_| _ = flow.task(()).name("queued").run(|()| ()));

        let text = expect(flow.wait_timeout(BRIEFLY), ErrorKind::TimedOut, &["and 13 more that are ready"]).to_string();
        for (task, state) in [
            ("slow", "is running on worker 0"),
            ("reader", "is waiting for \"grid\", which task \"slow\""),
            ("rewriter", "is waiting to change \"input\", which task \"slow\""),
            ("orphan", "is waiting for task \"slow\""),
            ("follower", "is waiting for task \"slow\""),
            ("gated", "is waiting for an event"),
            ("homeless", "is in context \"empty\", and the context has no workers"),
            ("queued", "is waiting for a worker"),
        ] {
            let is_about = |line: &&str| line.split("task \"").nth(1).is_some_and(|rest| rest.starts_with(task));
            assert!(text.lines().find(is_about).is_some_and(|line| line.contains(state)), "{task}: {text}");
        }
        drop(release);
        trigger.complete();
        flow.cancel();
        Ok(())
    });
    expect(outcome, ErrorKind::Cancelled, &[]);
}

#[test]
fn another_thread_sees_each_task_finish() {
    let (flow, (step, steps)) = (runtime(1).flow(), mpsc::channel::<()>());
    let (steps, monitor) = (flow.own(std::sync::Mutex::new(steps)), flow.monitor());
    flow.task(flow.own(0).commute()).try_run(|_| Err("counted too".into()));
    (0..5).for_each(|_| _ = flow.task(steps.update()).run(|steps| steps.get_mut().unwrap().recv().unwrap()));
    let watcher = std::thread::spawn(move || {
        for finished in 1..6 {
            eventually(|| monitor.finished() >= finished.max(2) - 1);
            assert_eq!(monitor.submitted(), 6);
            if finished == 2 {
                eventually(|| monitor.failure().is_some_and(|error| error.to_string().contains("counted too")));
            }
            step.send(()).unwrap();
        }
        monitor
    });
    assert!(flow.wait().is_err());
    drop(flow);
    let monitor = watcher.join().unwrap();
    assert!(monitor.finished() == 6 && monitor.failure().is_none());
}
