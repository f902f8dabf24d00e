//! The same programs, with their tasks spread over the CPU and two devices.

use tasklane::{Runtime, policy::Builtin};

use crate::{
    check_with,
    rig::{Rig, on_every_driver},
    seeds,
};

on_every_driver!(random_programs_give_the_sequential_result_on_the_cpu_and_two_devices);

fn random_programs_give_the_sequential_result_on_the_cpu_and_two_devices<D: Rig>() {
    let (devices, shuffle) = (D::pair(), Builtin::Shuffle { seed: 3 });
    // The small cap holds the largest task's buffers, and little more.
    let (roomy, tight) = (1 << 20, 12 << 10);
    let cases = [
        (shuffle, 1024, roomy),
        (shuffle, 16, tight),
        (Builtin::EarliestFinish, 1024, tight),
        (Builtin::Central, 3, roomy),
    ];
    for (case, (policy, window, cap)) in (0..).zip(cases) {
        let builder = Runtime::builder().workers(2).policy(policy).window(window).device_memory(cap);
        let runtime = devices.iter().cloned().fold(builder, |builder, device| builder.device(device)).build().unwrap();
        (0..seeds() / 3).for_each(|seed| drop(check_with::<D>(&runtime, 4 * seed + case, seed % 3 == 0)));
        for device in runtime.devices() {
            assert!(runtime.default_context().finished_by(device.worker).unwrap() > 0 && device.downloads.copies > 0);
            assert!(device.memory_used == 0 && device.memory_peak <= cap, "{device:?}");
        }
    }
}
