//! USDT.

use perfscope_testkit::{Value, perfscope, require};

use crate::probes::{field, orders, ten, trace};

fn and<T: Into<Value>>(mut values: Vec<Value>, last: T) -> Vec<Value> {
    values.push(last.into());
    values
}

#[test]
fn all_sites_fire_once_the_semaphore_is_raised() {
    require!(tracepoints(), program("gcc"));
    for flags in [&["-O2", "-fomit-frame-pointer"][..], &["-O0"]] {
        let probes = ["usdt:shop:sale(price=arg1,item=arg2:string)", "usdt:shop:global"];
        let output = trace(&orders("gcc", flags), &probes).success();
        assert_eq!(field(&output, "usdt:shop:sale", "price"), and(ten(|i| -i), 77));
        assert_eq!(field(&output, "usdt:shop:sale", "item"), and(ten(|_| "north"), "last"));
        assert_eq!(field(&output, "usdt:shop:global", "arg1"), ten(|i| 501 + i));
    }
}

#[test]
fn each_probe_is_listed_once() {
    require!(program("cc"));
    let program = orders("cc", &[]);
    let expected = format!("shop:global@{0}\nshop:sale@{0}\n", program.display());
    assert_eq!(perfscope!("usdt", "list", &program).success().stdout, expected);
    let sale = format!("sale@{}", program.display());
    assert_eq!(
        perfscope!("usdt", "list", sale, "--format", "json").success().table("usdt").len(),
        2
    );
    trace(&program, &["usdt:shop:sael"]).exits(2).says("the nearest is shop:sale");
}

#[test]
fn guest_a_static_probe_is_added_used_and_deleted() {
    require!(kernel("6.12"), tracepoints());
    let program = orders("cc", &[]);
    let subject = format!("shop:sale@{} price=%s item=+0(%s):string", program.display());
    perfscope!("usdt", "add", &subject).success();
    let output =
        perfscope!("trace", "-e", "shop:sale", "--format", "json", "--", &program).success();
    assert_eq!(field(&output, "shop:sale", "price"), and(ten(|i| -i), 77));
    assert_eq!(field(&output, "shop:sale", "item"), and(ten(|_| "north"), "last"));
    assert_eq!(perfscope!("usdt", "del", &subject).success().stdout, "Removed event: shop:sale\n");
}
