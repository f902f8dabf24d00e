//! A task on the CPU that fails to overwrite a datum whose value only a device has.

use tasklane::{ErrorKind, Flow, Handle, MatrixBuf, Runtime, Split, devices};

use crate::{
    CORE, builder, copies,
    harness::{eventually, expect},
    lone, mock, raise,
    rig::{
        Rig,
        mock::{Mock, Step},
        on_every_driver,
    },
    status,
};

on_every_driver!(a_write_that_fails_on_the_cpu_leaves_the_value_that_the_device_had);

fn a_write_that_fails_on_the_cpu_leaves_the_value_that_the_device_had<D: Rig>() {
    let failures: [fn(&Flow<'static, 'static>, Handle<'static, u64>); 6] = [
        |flow, x| _ = flow.task(x.write()).try_run(|_| Err("as planned".into())),
        |flow, x| _ = flow.task(x.write()).run(|_| panic!("as planned")),
        |flow, x| _ = flow.task(x.write()).worker(CORE).try_cpu(|_| Err("as planned".into())).submit(),
        |flow, x| {
            let broken = flow.declare(|| -> u64 { panic!("as planned") });
            flow.task((x.write(), broken.read())).run(|_| unreachable!());
        },
        |flow, x| {
            let failed = flow.task(()).try_run(|()| Err("as planned".into()));
            flow.task(x.write()).after(failed).run(|_| unreachable!());
        },
        |flow, x| {
            flow.cancel();
            flow.task(x.write()).run(|_| unreachable!());
        },
    ];
    let (runtime, _) = lone::<D>();
    for (case, fail) in failures.into_iter().enumerate() {
        let flow = runtime.flow();
        let x = flow.own(10_u64);
        raise::<D>(&flow, x);
        flow.wait().unwrap();
        fail(&flow, x);
        flow.wait().unwrap_err();
        raise::<D>(&flow, x);
        assert_eq!(*flow.read(x).unwrap(), 12, "case {case}");
    }
    assert_eq!(copies(&runtime), (6, 6));
}

#[test]
fn a_write_that_succeeds_fetches_nothing_and_frees_the_device() {
    let (runtime, _) = mock();
    let flow = runtime.flow();
    let x = flow.own(10_u64);
    raise::<Mock>(&flow, x);
    flow.task(x.write()).run(|x| *x = 5);
    flow.wait().unwrap();
    assert_eq!((copies(&runtime), status(&runtime).memory_used), ((1, 0), 0));
    flow.task(x.write()).try_run(|_| Err("as planned".into()));
    flow.wait().unwrap_err();
    assert_eq!(*flow.read(x).unwrap(), 5);
}

/// Needs all the memory of a device that has room for one block.
fn fill_device(runtime: &Runtime) {
    runtime.scope(|flow| raise::<Mock>(flow, flow.own(0_u64))).unwrap();
}

#[test]
fn a_value_that_is_evicted_under_the_body_stays_out_of_its_way_and_comes_back_only_after_a_failure() {
    for fails in [false, true] {
        let runtime = builder(&Mock::pair()[..1]).device_memory(256).build().unwrap();
        let mut matrix = MatrixBuf::from_fn(3, 2, |row, column| (10 * row + column) as u64).unwrap();
        let outcome = runtime.try_scope(|flow| {
            let whole = flow.data(&mut *matrix);
            raise::<Mock>(flow, flow.tiles(whole, Split::At(&[1]), Split::Parts(1))?[(1, 0)]);
            flow.task(whole.write()).try_run(|whole| {
                whole.iter_columns_mut().for_each(|column| column.fill(7));
                fill_device(&runtime);
                assert!(whole.iter_columns().flatten().all(|&element| element == 7));
                if fails { Err("as planned".into()) } else { Ok(()) }
            });
            Ok(())
        });
        assert_eq!(outcome.err().map(|error| error.kind()), fails.then_some(ErrorKind::Failed));
        assert_eq!(matrix.into_vec(), if fails { [7, 11, 21, 7, 12, 22] } else { [7; 6] });
    }
}

#[test]
fn a_value_whose_eviction_is_under_way_when_the_body_fails_is_kept_even_if_that_copy_fails() {
    for copy_fails in [false, true] {
        let [device, _] = Mock::pair();
        let runtime = builder(std::slice::from_ref(&device)).device_memory(256).build().unwrap();
        let (kept, other) = (runtime.keep(10_u64), std::sync::Mutex::new(runtime.flow()));
        device.driver().hold(Step::Download);
        if copy_fails {
            device.driver().fail(Step::Download, 0, devices::ErrorKind::Failed);
        }
        let outcome = runtime.try_scope(|flow| {
            let x = flow.borrow(&kept)?;
            raise::<Mock>(flow, x);
            flow.task(x.write()).try_run(|_| {
                let other = other.lock().unwrap();
                raise::<Mock>(&other, other.own(0_u64));
                eventually(|| device.driver().is_holding());
                device.driver().release(Step::Download);
                Err("as planned".into())
            });
            Ok(())
        });
        expect(outcome, ErrorKind::Failed, &["as planned"]);
        assert_eq!(*kept.read().unwrap(), 11);
    }
}
