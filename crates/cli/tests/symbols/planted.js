// Programs whose stacks and shares are known. The first argument names one.
'use strict';
const fs = require('node:fs');
const os = require('node:os');
const vm = require('node:vm');
const threads = require('node:worker_threads');

// Makes a system call that shows `number`. No process has such a pid.
function mark(number) {
  try { os.getPriority(5000000 + number); } catch { /* It never exists. */ }
}

// One of V8's functions for its own tests, which `--allow-natives-syntax` offers.
const native = (name) => new Function('f', `return %${name}(f)`);

function inner(number) { if (number) mark(number); return 1; }
function middle(number) { return inner(number) + 1; }
function outer(number) { return middle(number) + 1; }

function optimize(how, top, ...others) {
  [top, ...others].forEach(native('PrepareFunctionForOptimization'));
  top(99), top(99);
  native(how)(top);
  top(0);
}

function spoil(number) { if (number !== 99 && number) native('DeoptimizeFunction')(spoiled), mark(number); }
function passes(number) { spoil(number); return 1; }
function spoiled(number) { return passes(number) + 1; }

class Shop { sell() { mark(5); } }
function größe() { mark(6); }
function compare() { mark(7); return 0; }
function toJSON() { mark(8); }
function descend(depth) { return depth ? descend(depth - 1) + 1 : mark(9); }
async function resumed() { await null; mark(12); }
function inWorker() { mark(13); }

function calls() {
  outer(1);
  [outer, middle, inner].forEach(native('CompileBaseline'));
  outer(2);
  // Where there is no Maglev, the baseline code runs again.
  optimize('OptimizeMaglevOnNextCall', outer, middle, inner);
  outer(3);
  optimize('OptimizeFunctionOnNextCall', outer, middle, inner);
  outer(4);
  new Shop().sell();
  größe();
  [2, 1].sort(compare);
  JSON.stringify({ toJSON });
  descend(500);
  native('NeverOptimizeFunction')(spoil);
  optimize('OptimizeFunctionOnNextCall', spoiled, passes);
  spoiled(10);
  const named = {};
  named.later = function () { mark(11); };
  named.later();
  resumed();
  new threads.Worker(__filename);
}

// Functions that live for a moment, so that others get their places.
function make(number, work) {
  const source = `(work) => {
    function inlined_${number}(n) { return work(n) + 1; }
    return [function made_${number}(n) { return inlined_${number}(n) + 1; }, inlined_${number}];
  }`;
  return vm.runInThisContext(source, `script_${number}`)(work);
}

function churn() {
  native('NeverOptimizeFunction')(mark);
  for (let number = 100; number < 220; number++) {
    const [made, inlined] = make(number, mark);
    if (number % 2) optimize('OptimizeFunctionOnNextCall', made, inlined);
    made(number);
    if (number % 10 === 0) gc();
  }
}

// Each step waits for the one before, so it takes as long wherever its code lies.
function heavy(x, steps) { for (let i = 0; i < 3 * steps; i++) x = Math.imul(x, x) ^ i; return x; }
function light(x, steps) { for (let i = 0; i < steps; i++) x = Math.imul(x, x) ^ i; return x; }
function both(x, steps) { return light(heavy(x, steps), steps); }

function split() {
  let x = 3;
  (() => { // the anonymous line
    for (let round = 0; ; round++) {
      // Turns of one length can fall into step with the samples.
      x = both(x, 2000 + Math.random() * 12000 | 0);
      if (round === 2000) fs.writeSync(1, 'warm\n');
    }
  })();
}

const cell = new Int32Array(new SharedArrayBuffer(4));
// The time that this thread has not spent on a CPU or waiting for one.
function asleep() {
  const [running, queued] = fs.readFileSync('/proc/thread-self/schedstat', 'utf8').split(' ');
  return performance.now() - running / 1e6 - queued / 1e6;
}
function wait(milliseconds) {
  const start = asleep();
  Atomics.wait(cell, 0, 0, milliseconds);
  return asleep() - start;
}
function longWait() { return wait(15); }
function shortWait() { return wait(5); }

function waits() {
  let [long, short] = [0, 0];
  for (let round = 0; round < 25; round++) long += longWait(), short += shortWait();
  console.log(JSON.stringify({ table: 'planted', share: long / (long + short) }));
}

// Short calls of every sort. Each function's name begins with that of its only caller, but `a_k_l` calls back.
function a_b_c(n) { return { n, text: `item ${n}` }; }
function a_b(n) { return Array.from({ length: 8 }, (_, i) => i + n).map(a_b_c); }
function a_d_e(left, right) { return left.n % 7 - right.n % 7; }
function a_d(items) { return items.sort(a_d_e); }
function a_f(items) { return /(?:\w+ )*item \d+7$/.test(items[0].text); }
function a_g_h(key, value) { return value; }
function a_g(items) { return JSON.stringify(items[1], a_g_h); }
function a_i_j(n) { if (n % 64 === 0) throw new RangeError(); return Math.pow(n, 1.5); }
function a_i(n) { try { return a_i_j(n); } catch { return 0; } }
function a_k(n) { return n < 2 ? n : a_k_l(n - 1) + a_k_l(n - 2); }
function a_k_l(n) { return a_k(n); }
function a(n) {
  const items = a_d(a_b(n));
  return [a_f(items), a_g(items), a_i(n), a_k(8)];
}

function mixed() {
  const kept = [];
  fs.writeSync(1, 'warm\n');
  for (let n = 0; ; n++) kept[n % 20000] = a(n);
}

if (threads.isMainThread) ({ calls, churn, split, waits, mixed })[process.argv[2]]();
else inWorker();
