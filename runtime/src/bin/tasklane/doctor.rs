//! `tasklane doctor`. What is only missing is advice, and what is broken fails the command.

use std::{
    env, fs,
    io::{self, Write},
    path::Path,
    time::Instant,
};

use tasklane::{
    BoxError, Runtime, Split,
    comm::{Local, Rank},
    shm::{Kind, Segment},
};

/// What was found, and what to do about it.
type Finding = (String, Option<String>);

fn read(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().into())
}

/// The value after a name at the start of one of a file's lines.
fn field(path: &str, name: &str) -> Option<String> {
    Some(read(path)?.lines().find_map(|line| line.strip_prefix(name))?.trim().into())
}

fn cores() -> Finding {
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let online = read("/sys/devices/system/cpu/online").unwrap_or("unknown".into());
    (
        format!("{usable} usable, of the CPUs {online}"),
        (usable == 1).then(|| "tasks will run one at a time; widen the mask or the quota".into()),
    )
}

fn mask() -> Finding {
    let (mask, online) = (field("/proc/self/status", "Cpus_allowed_list:"), read("/sys/devices/system/cpu/online"));
    let cure = "it leaves CPUs out; widen it with taskset, mpiexec --bind-to none or srun --cpus-per-task";
    (mask.clone().unwrap_or("unknown".into()), (mask != online).then(|| cure.into()))
}

/// The least of the control group's and its ancestors', under either version.
fn quota() -> Finding {
    let groups = read("/proc/self/cgroup").unwrap_or_default();
    let paths = groups
        .lines()
        .filter_map(|line| line.splitn(3, ':').nth(2))
        .flat_map(|path| Path::new(path.trim_start_matches('/')).ancestors());
    let limit = |group: &Path| {
        let (new, old) = (Path::new("/sys/fs/cgroup").join(group), Path::new("/sys/fs/cgroup/cpu").join(group));
        let text = read(new.join("cpu.max")).or_else(|| {
            Some(format!("{} {}", read(old.join("cpu.cfs_quota_us"))?, read(old.join("cpu.cfs_period_us"))?))
        })?;
        let (time, period) = text.split_once(' ')?;
        Some(time.parse::<u64>().ok()? as f64 / period.parse::<f64>().ok()?)
    };
    match paths.filter_map(limit).reduce(f64::min) {
        Some(cores) => (
            format!("{cores:.2} cores"),
            Some("there are no more workers than this; raise it with docker --cpus or systemd's CPUQuota".into()),
        ),
        None => ("none".into(), None),
    }
}

fn huge_pages() -> Finding {
    let count = |size: &str, which: &str| {
        read(format!("/sys/kernel/mm/hugepages/hugepages-{size}kB/{which}_hugepages")).unwrap_or("0".into())
    };
    let mode = |file: &str| {
        let modes = read(format!("/sys/kernel/mm/transparent_hugepage/{file}")).unwrap_or_default();
        modes.split(['[', ']']).nth(1).unwrap_or("never").to_owned()
    };
    let [small, large] = ["2048", "1048576"].map(|size| format!("{} of {}", count(size, "free"), count(size, "nr")));
    let found = format!(
        "{small} free at 2 MiB, {large} at 1 GiB; transparent: {}, and for shared memory {}",
        mode("enabled"),
        mode("shmem_enabled")
    );
    let cure = "only segments that require them need them; reserve some with `sysctl vm.nr_hugepages=512`";
    (found, (count("2048", "free") == "0").then(|| cure.into()))
}

fn shared_memory() -> Finding {
    let cure = || {
        Some("named segments and MPI need room there; use `docker run --shm-size=1g`, or `mount -o remount,size=1G /dev/shm`".into())
    };
    // SAFETY: zeroes are a valid structure, the call writes only that, and the path ends in a zero.
    let usage = unsafe {
        let mut usage: libc::statvfs = std::mem::zeroed();
        (libc::statvfs(c"/dev/shm".as_ptr(), &mut usage) == 0).then_some(usage).ok_or_else(io::Error::last_os_error)
    };
    match usage.map(|usage| {
        [usage.f_bavail, usage.f_blocks].map(|blocks| (u128::from(blocks) * u128::from(usage.f_frsize)) >> 20)
    }) {
        Ok([free, size]) => (format!("{free} MiB free of {size}"), cure().filter(|_| free < 256)),
        Err(error) => (error.to_string(), cure()),
    }
}

#[cfg(any(feature = "opencl", feature = "cuda"))]
fn devices<D: tasklane::devices::Driver>(cure: &str) -> Finding {
    let found = tasklane::devices::Device::<D>::discover();
    let names = found
        .devices
        .iter()
        .map(|device| format!("{} ({} MiB)", device.properties().name, device.properties().memory >> 20));
    match found.reason {
        _ if !found.devices.is_empty() => (Vec::from_iter(names).join(", "), None),
        reason => (reason.map_or("none".into(), |reason| format!("none: {reason}")), Some(cure.into())),
    }
}

#[cfg(not(all(feature = "opencl", feature = "cuda", feature = "mpi")))]
fn unbuilt(feature: &str, found: Option<String>, cure: &str) -> Finding {
    let (found, cure) = found.map_or((String::new(), format!("{cure}, and ")), |found| {
        (format!(", though the machine has {found}"), String::new())
    });
    (format!("not in this build{found}"), Some(format!("{cure}build with `--features {feature}`")))
}

fn opencl() -> Finding {
    let cure = "install ocl-icd-opencl-dev and your card's driver, or pocl-opencl-icd for the CPU";
    #[cfg(feature = "opencl")]
    return devices::<tasklane::devices::opencl::OpenCl>(cure);
    #[cfg(not(feature = "opencl"))]
    unbuilt(
        "opencl",
        fs::read_dir("/etc/OpenCL/vendors")
            .ok()
            .and_then(|mut files| Some(files.next()?.ok()?.path().display().to_string())),
        cure,
    )
}

fn cuda() -> Finding {
    let cure = "install NVIDIA's driver and the CUDA toolkit";
    #[cfg(feature = "cuda")]
    return devices::<tasklane::devices::cuda::Cuda>(cure);
    #[cfg(not(feature = "cuda"))]
    unbuilt("cuda", Path::new("/dev/nvidiactl").exists().then(|| "NVIDIA's driver".into()), cure)
}

/// MPI isn't started, since that can open ports, or hang without its launcher.
fn mpi() -> Finding {
    let folders = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    let launchers = ["mpiexec", "mpiexec.openmpi", "mpiexec.mpich", "srun"]
        .into_iter()
        .flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
    let launcher = launchers.into_iter().find(|path| path.is_file()).map(|path| path.display().to_string());
    let cure = "install libopenmpi-dev, openmpi-bin and libclang-dev";
    #[cfg(feature = "mpi")]
    return (
        format!(
            "{}; launcher: {}",
            tasklane::comm::Mpi::library().lines().next().unwrap_or_default().trim_end_matches('\0'),
            launcher.as_deref().unwrap_or("none")
        ),
        launcher.is_none().then(|| cure.into()),
    );
    #[cfg(not(feature = "mpi"))]
    unbuilt("mpi", launcher, cure)
}

fn expect<T: PartialEq + std::fmt::Debug>(actual: T, expected: T) -> Result<(), BoxError> {
    if actual == expected {
        Ok(())
    } else {
        Err(format!("the result is {actual:?}, and should be {expected:?}").into())
    }
}

fn test_flow() -> Result<String, BoxError> {
    const TASKS: u64 = 16_000;
    let (runtime, mut counts) = (Runtime::builder().trace("").build()?, [0u64; 16]);
    let start = Instant::now();
    runtime.try_scope(|flow| {
        let counts = flow.chunks(flow.data(&mut counts[..]), Split::Every(1))?;
        counts
            .iter()
            .cycle()
            .take(TASKS as usize)
            .for_each(|count| _ = flow.task(count.update()).run(|count| count[0] += 1));
        Ok(())
    })?;
    let nanos = start.elapsed().as_nanos() / u128::from(TASKS);
    expect(counts, [TASKS / 16; 16])
        .map(|()| format!("{TASKS} tasks on {} workers, {nanos} ns each", runtime.workers()))
}

fn test_ranks() -> Result<String, BoxError> {
    let sums = Local::new(2).run(|comm| {
        Ok(Runtime::builder().trace("").workers(1).devices("none").build()?.scope_on(comm, |flow| {
            let (x, y) = (flow.declare_on(Rank(0), || 20)?, flow.declare_on(Rank(1), || 22)?);
            flow.task((y.update(), x.read())).run(|(y, x)| *y += x);
            Ok(*flow.read(y)?)
        })?)
    })?;
    expect(sums, vec![42; 2]).map(|()| "a flow on 2 ranks in this process".into())
}

fn test_memory() -> Result<String, BoxError> {
    let segment = Segment::builder(1 << 20).kind(Kind::Memfd).prefault(true).create()?;
    expect(segment.len(), 1 << 20).map(|()| "a shared segment of 1 MiB".into())
}

type Check = fn() -> Finding;

pub fn run(out: &mut impl Write) -> Result<(), BoxError> {
    let checks: [(&str, Check); _] = [
        ("cores", cores),
        ("mask", mask),
        ("quota", quota),
        ("huge pages", huge_pages),
        ("/dev/shm", shared_memory),
        ("OpenCL devices", opencl),
        ("CUDA devices", cuda),
        ("MPI", mpi),
    ];
    for (name, check) in checks {
        let (found, cure) = check();
        writeln!(out, "{:16}{found}", format!("{name}:"))?;
        cure.into_iter().try_for_each(|cure| writeln!(out, "{:16}→ {cure}", ""))?;
    }
    let mut failures = 0;
    for test in [test_flow, test_ranks, test_memory] {
        let outcome = test().inspect_err(|_| failures += 1);
        writeln!(
            out,
            "{:16}{}",
            "self-test:",
            outcome.map_or_else(|error| format!("FAILED: {error}"), |done| format!("passed: {done}"))
        )?;
    }
    if failures == 0 { Ok(()) } else { Err(format!("{failures} of the self-tests failed").into()) }
}
