//! Where Python's frames stand among the native ones.

/// What a native frame is to a Python programmer.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Role {
    /// A call of the interpreter's loop. It runs one group of Python frames.
    Loop,
    /// Code of the interpreter that only passes a call on, or that has no name.
    Plumbing,
    /// Anything else, such as a built-in function, the collector or an extension.
    Work,
}

impl Role {
    /// Of a function in the interpreter's own file.
    pub(super) fn of(name: Option<&str>) -> Self {
        const PREFIXES: &str = "_PyEval_Eval PyEval_Eval _PyEval_Vector _PyEval_Frame _PyEvalFrame \
            _PyFrame_ _PyThreadState_PopFrame _PyThreadState_PushFrame clear_thread_frame frame_dealloc \
            PyObject_Call _PyObject_Call _PyObject_FastCall _PyObject_MakeTpCall PyCFunction_Call \
            cfunction_call call_function do_call_core function_code_fastcall slot_ type_call \
            gen_send gen_iternext _PyGen_Send PyIter_Send builtin_exec run_mod run_eval_code_obj \
            pyrun_ PyRun_ _PyRun_ pymain_ Py_RunMain Py_BytesMain _TAIL_CALL_ _Py_CallBuiltin _PyCall";
        let Some(name) = name else { return Self::Plumbing };
        if name.starts_with("_PyEval_EvalFrameDefault") {
            Self::Loop
        } else if name.contains("ectorcall")
            || name.contains("VectorCall")
            || PREFIXES.split_ascii_whitespace().any(|prefix| name.starts_with(prefix))
        {
            Self::Plumbing
        } else {
            Self::Work
        }
    }
}

/// A native frame's role, and the lowest address of its part of the stack if that is known.
pub(super) type Native = (Role, Option<u64>);

/// Says for each group of Python frames which native frame it stands before, and returns how many native frames are
/// to be believed. Both are innermost first. A group's anchor is an address in its loop's frame, or 0.
pub(super) fn place(
    natives: &[Native],
    is_complete: bool,
    anchors: &[u64],
    places: &mut Vec<usize>,
) -> usize {
    places.clear();
    let is_unwound = natives.first().is_some_and(|(_, address)| address.is_some());
    if is_unwound && anchors.first().is_some_and(|&anchor| anchor != 0) {
        let mut place = 0;
        for &anchor in anchors {
            let is_below = |next: &Native| next.1.is_some_and(|at| at <= anchor || anchor == 0);
            place += natives.iter().skip(place + 1).take_while(|next| is_below(next)).count();
            // Where the last frame of a cut stack ends is not known.
            let is_beyond = place + 1 == natives.len() && natives[place].0 != Role::Loop;
            places.push(place + usize::from(is_beyond));
        }
        return natives.len();
    }
    let loops = || (0..natives.len()).filter(|&index| natives[index].0 == Role::Loop);
    let first_inside = natives.iter().position(|native| native.0 != Role::Work);
    match loops().count().checked_sub(anchors.len()) {
        // The innermost loop may be just starting or ending, and have no frame.
        Some(spare @ (0 | 1)) if is_complete => places.extend(loops().skip(spare)),
        // A chain of frame pointers through an interpreter that has none says nothing of its callers.
        _ if !is_unwound => {
            let kept = loops().next().map_or(natives.len(), |first| first + 1);
            places.resize(anchors.len(), loops().next().unwrap_or(kept));
            return kept;
        }
        // In a stripped file the loop's cold part has no name, and is most likely to be the innermost.
        None if is_complete => {
            places.resize(anchors.len() - loops().count(), first_inside.unwrap_or(natives.len()));
            places.extend(loops());
        }
        _ => places.extend(loops().chain(std::iter::repeat(natives.len())).take(anchors.len())),
    }
    natives.len()
}
